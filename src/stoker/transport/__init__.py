"""Pooled memory, and sending a nested batch through it."""
