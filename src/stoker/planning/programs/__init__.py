"""Plans for the `Dataset` classes that people write: `__getitem__`, run on a batch at once."""
