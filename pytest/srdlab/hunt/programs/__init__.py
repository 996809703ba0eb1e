"""Hunting in a user's program, by deterministic runs of it."""
