"""The modes of torch that a forked worker inherits, and that can change what a dataset computes."""

from typing import Any

import torch


class TorchModes:
    """As they are now. A replacement is forked inside `next()`, perhaps under other modes."""

    def __init__(self) -> None:
        self._dtype, self._grad = torch.get_default_dtype(), torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A worker that is not forked inherits none.

    def restore(self) -> None:
        """For the rest of this process's life."""
        self._entered = torch.inference_mode(self._inference)
        self._entered.__enter__()
        torch.set_default_dtype(self._dtype)
        torch.set_grad_enabled(self._grad)
        torch.set_autocast_enabled("cpu", self._autocast[0])
        torch.set_autocast_dtype("cpu", self._autocast[1])
