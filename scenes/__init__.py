"""The lessons. They read `simulator.trace`, nothing else of the engines, and never import torch."""
