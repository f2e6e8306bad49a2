"""The widgets that show two runs at once."""
