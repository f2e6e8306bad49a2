"""The trace: its events, how it is written and read, and what can be said of it. Never imports torch."""
