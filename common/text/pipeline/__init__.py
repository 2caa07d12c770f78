"""From files to padded token ids: row sources, tokenizers and shapes."""
