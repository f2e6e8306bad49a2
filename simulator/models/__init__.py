"""Finding a model, reading its checkpoint in place, and building it without its weights."""
