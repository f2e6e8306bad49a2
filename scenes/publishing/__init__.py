"""From a scene to files that can be published."""
