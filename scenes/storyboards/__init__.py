"""From a trace to chapters of beats and captions. Plain data: no Manim."""
