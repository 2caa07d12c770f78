"""Speech records and wav2vec2 CTC fine-tuning."""
