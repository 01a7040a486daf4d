"""A file for each env library."""
