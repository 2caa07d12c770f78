"""What the models share: layers, losses, the training step, the loader and generation."""
