"""Speech records, and fine-tuning and transcribing with wav2vec2 and Whisper."""
