"""Reading files and finding them: tables, JSON, audio, buckets, Kaggle's mounts and locks."""
