"""A task becomes a batch: the plain fetchers, and collation."""
