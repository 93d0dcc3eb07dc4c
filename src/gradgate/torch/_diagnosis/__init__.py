"""Running a bad batch again, to find what made it bad."""
