"""Which indices come next."""
