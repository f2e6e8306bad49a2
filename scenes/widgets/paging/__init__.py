"""The widgets of the paging lesson."""
