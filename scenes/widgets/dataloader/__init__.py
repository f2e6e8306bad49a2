"""The widgets of the dataloader lesson."""
