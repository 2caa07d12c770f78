"""What runs beside a notebook's cells: the check for stale results, and hiding credentials."""
