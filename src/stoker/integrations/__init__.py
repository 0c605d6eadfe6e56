"""Adapters for frameworks. Each imports its framework, and nothing in Stoker imports them."""
