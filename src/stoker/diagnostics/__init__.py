"""Errors, warnings and explanations."""
