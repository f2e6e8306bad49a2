"""The widgets of the pipeline lesson."""
