"""Counting: the tracker, the episode table and its summaries. Imports nothing else of ours."""
