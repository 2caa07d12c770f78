"""Forced alignment: find where each word of a flawed transcript is said, and where to cut."""
