"""Motion prediction on the Lyft Level 5 dataset."""
