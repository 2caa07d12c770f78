"""The rules by which each mark and each word of a transcript gets one spelling."""
