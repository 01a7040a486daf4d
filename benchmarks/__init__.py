"""Rollbook beside its peers, on equal work. Run with `make bench`."""
