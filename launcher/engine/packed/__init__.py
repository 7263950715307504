"""Weights that stay packed in memory, and are widened a matrix or a tile at a time."""
