"""Threads and state that stay sound when any thread forks."""
