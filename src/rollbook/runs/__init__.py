"""The run folder: writing it, and reading it at any moment."""
