"""Adapters for frameworks. Each imports its framework, and nothing else in Stoker imports them.

`lightning`, `accelerate` and `transformers` resume exactly through `resume_points`, and refuse an
unsupported release through `versions`. They reach the engine only through `loader.extension`. `ray`
is an executor, and so also builds on `runtime`, `execution` and `transport`.
"""
