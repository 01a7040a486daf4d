"""Turning other trainers' logs into runs."""
