"""Runs a model whose weights are spread over GPU, CPU and disk."""
