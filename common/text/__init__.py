"""Text-to-text with T5, and classification with RoBERTa."""
