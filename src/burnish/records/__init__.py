"""What tuning has found: the database, record files and the hub. Records are plain data, and never code."""
