"""Envs that are played in other processes, on Ray."""
