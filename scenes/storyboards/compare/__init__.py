"""The storyboards that set two runs side by side."""
