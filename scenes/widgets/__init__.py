"""The parts of a picture. A widget is a function from data to shapes; `canvas` makes them Manim objects."""
