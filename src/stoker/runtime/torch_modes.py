"""`TorchModes`: the settings of torch that a forked worker inherits, and its results depend on."""

import torch

from stoker._types import Reduction


class TorchModes:
    """The default dtype, and the gradient, inference and autocast modes, as they are now.

    A replacement worker is forked inside `next()`, perhaps under other modes than the first ones
    were.
    """

    def __init__(self) -> None:
        self._dtype = torch.get_default_dtype()
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._autocast = torch.is_autocast_enabled("cpu")
        self._autocast_dtype = torch.get_autocast_dtype("cpu")

    def __reduce__(self) -> Reduction:
        return type(None), ()  # A worker that is not forked inherits none.

    def restore(self) -> None:
        """Puts the modes into force, for the rest of this process's life."""
        self._entered = torch.inference_mode(self._inference)
        self._entered.__enter__()
        torch.set_default_dtype(self._dtype)
        torch.set_grad_enabled(self._grad)
        torch.set_autocast_enabled("cpu", self._autocast)
        torch.set_autocast_dtype("cpu", self._autocast_dtype)
