"""Stoker against its peers. Run with `make bench`."""
