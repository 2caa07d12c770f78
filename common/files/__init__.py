"""Reading files and finding them: tables, JSON, buckets, Kaggle's mounts and fingerprints."""
