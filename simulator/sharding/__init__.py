"""Deals a data loader's samples among ranks."""
