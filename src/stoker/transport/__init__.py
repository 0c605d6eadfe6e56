"""Pooled memory, and sending batches between processes through it.

`segments` maps memory, `pool` lends it to batches, and `idle` limits what waits to be reused. A
worker's `sender` pickles a batch with `pickling`, leaves its large buffers in shared segments, and
writes `messages` to a `channel`. The main process's `receiver` maps those segments, and returns
them once the batch is dropped. `local_classes` and `remote_errors` carry what pickle cannot.
`packed_list` is a public list in shared memory.
"""
