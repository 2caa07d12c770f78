"""What the models share: layers, dropout, losses, the training step, and Keras's internals."""
