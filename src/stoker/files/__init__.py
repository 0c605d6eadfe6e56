"""Datasets that read published files in place.

`sharded` and `packed` have the public classes, and import the rest, with pyarrow and fsspec, when
one is made. `patterns` finds the files, and `storage` reads ranges of their bytes. A format of
`columnar` or `records` scans a file once into an `index`, and reads it by blocks. `shards` numbers
the rows of all the files, and `block_cache` shares the blocks that are in use among the workers.
`documents` and `token_sources` give `packed` its tokens.
"""
