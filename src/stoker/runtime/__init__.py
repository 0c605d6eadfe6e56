"""Running an epoch."""
