"""Word n-gram models: counting, ARPA files, and the CTC beam search that uses them."""
