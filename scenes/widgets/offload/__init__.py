"""The widgets of the offload lesson."""
