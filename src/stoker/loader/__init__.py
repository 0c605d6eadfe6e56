"""The public `DataLoader`, and its iterator.

`dataloader` subclasses torch's loader, and `installation` patches torch's own. Either gives the
loader an `engine`, which reads its `options` into a `LoaderConfig` and makes an `iterator`.
`autotuner` implements `num_workers="auto"`. `compatibility` and `frameworks` support what other
libraries do to a loader, and `extension` is all that the command line and the adapters may use.
"""
