"""The compiler, which turns a dataset into a faster fetcher or gives the reason why it cannot.

`planner` chooses between two plans. `programs` runs a `__getitem__` once for a whole batch, if
every operation in it has a rule. `calls` runs any other code in its own order, with quicker calls.
Both take their image kernels from `vision`. `text` has the rules for Hugging Face's libraries, and
`caching` is `cache=`. `refusals` has the exceptions with which any of them gives up.
"""
