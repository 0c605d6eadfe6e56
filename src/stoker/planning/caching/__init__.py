"""`cache=`: doing repeatable work once for all workers, epochs and ranks.

`store` is the shared memory, and `sharing` finds the other ranks' store. `cache` is one loader's
use of it. `vision/image_cache.py` puts a `BatchPlan`'s pixels there. For any other code:

    first call   `instrumenting` recompiles a function so that `hook` sees what it reads and
                 calls. While every call is one that `effects` lists, a `Recorder` takes `snapshots`
                 of the live variables. `memoizer` stores the best one with its `trace` of reads.
    later call   the trace is read again from the live objects and files. If their `summaries` are
                 the same, the function goes on from the snapshot's place among its `boundaries`.

`decorator` is `@stoker.cached`, which records in the same way, and accepts any call.
"""
