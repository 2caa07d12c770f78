"""Storing examples: record shards, sets of them, and the parallel maps that make them."""
