"""Audio and transcripts as users have them: decoding the one, and spelling the other one way."""
