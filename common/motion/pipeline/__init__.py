"""From records and zarrs to batches."""
