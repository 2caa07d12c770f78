"""Our side and the peer's of each comparison in `benchmarks.bench`."""
