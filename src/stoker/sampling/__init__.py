"""Deciding which indices come next, in a way that can be saved and resumed.

The loader reads a sampler through a `cursor.Cursor`, which `cursor_factory` chooses from what
`sampler_info` and `builtin` tell about it. torch's own samplers get one of `array_cursors`, over
the arrays that `orders`, `weighted` and `permutation` compute. Any other sampler is iterated by
`sampler_cursor`. `samplers`, `by_length` and `shard_sampler` have the public classes.

A `ShardSampler`'s order is computed by `shard_order`, from a dataset's `blocks` and the pattern
that `mixing` gives. Without `seed=`, `shard_cursor` resumes it.
"""
