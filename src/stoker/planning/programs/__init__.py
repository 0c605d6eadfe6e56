"""`BatchPlan`, which runs a dataset's `__getitem__` once for a whole batch.

    first batch   `evaluator` walks the method's syntax, with `values` that stand for all of the
                  samples. It records each operation in a `graph`, and each of its `reads` of the
                  user's objects as a guard.
    later batch   `program` calls the graph's function, and walks again if a guard fails.
    every batch   `assembly` collates the result. If anything is refused, `fetcher` calls the
                  dataset's own code instead, which is safe because no operation has an effect.

`calls` is the table of the functions and methods that have a rule.
"""
