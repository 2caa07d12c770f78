"""A classifier's labels: reading them, scoring them, and writing them in a submission."""
