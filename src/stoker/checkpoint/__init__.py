"""Epochs and saved states."""
