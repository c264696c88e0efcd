"""Reads a Keras model into the graph, and writes the result into a copy of it."""
