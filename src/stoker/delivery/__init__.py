"""The last step before the training loop: pinning a batch, or copying it to a device.

`transfer` has the protocol. `pinning` implements it for `pin_memory=True`, and `cuda` for a CUDA
device. `nesting` finds the tensors in a batch.
"""
