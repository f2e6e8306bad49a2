"""Two runs of one kind, side by side."""
