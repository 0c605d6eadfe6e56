"""Turning a task's indices into a batch, in whichever thread or process the worker is.

A `producer.BatchProducer` does one worker's work for an epoch, as `config` describes it. It calls a
fetcher: `fetchers` for a map-style dataset, `streams` for an iterable one, `concurrent` (on a
`call_pool`) for `concurrency=`, or a compiled plan's. Fetchers share `sample_loop`, which seeds and
times each sample and names a failing one through `error_context`. Then `collation` builds the
batch, with `stacking` and `eager_stacker`.

With each batch goes a `report`. It carries the changes to the `worker_state`, from which the worker
can be resumed, and which `state_tracker` or `stream_tracker` keeps.
"""
