"""From text to padded token ids: tokenizers, their cache, and the shapes of batches."""
