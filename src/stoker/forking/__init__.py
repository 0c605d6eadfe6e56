"""Threads, signals and state that stay sound when any thread of the process forks.

`hooks` runs around every fork: it pauses Stoker's threads before it, and resets inherited objects
in the child. `fork_safe_thread` is a thread that obeys those hooks, and `promise` carries its
results back. `signals` defers signal handlers while a process is started, and `thread_pools` keeps
BLAS and OpenMP to one core in workers.
"""
