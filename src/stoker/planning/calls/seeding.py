"""A quicker `torch.manual_seed`, which datasets call to transform an image and its mask alike."""

import sys
from typing import Any

import numpy as np

from stoker.planning.calls.dispatch import DECLINED


def manual_seed(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """The rule for `torch.manual_seed(seed)`. It makes the same call, with no stack to format.

    For each kind of device that is not initialised, torch formats the whole stack in case seeding
    it fails later. That takes nearly all of the call's time.
    """
    is_number = len(arguments) == 1 and type(arguments[0]) in (int, np.int64, np.int32, np.uint32)
    if not is_number or keywords or hasattr(sys, "tracebacklimit"):
        return DECLINED
    try:
        sys.tracebacklimit = 0
        return original(*arguments)
    finally:
        vars(sys).pop("tracebacklimit", None)
