"""Where examples are read from: our records, public ones, or a zarr."""
