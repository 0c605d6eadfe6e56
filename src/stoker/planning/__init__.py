"""A dataset becomes a faster fetcher, or a reason why not."""
