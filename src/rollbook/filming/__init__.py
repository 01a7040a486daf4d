"""Videos of the very episodes that an evaluation scores."""
