"""Tables that live in RAM or on disk, and lend the GPU only the rows that a step needs."""
