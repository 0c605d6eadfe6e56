"""Rules for v2's work on tensors of floats: `MixUp`, `CutMix` and `Normalize`."""

import contextlib
import functools
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from stoker import _torch
from stoker.fetching.stacking import is_plain
from stoker.kernels import output
from stoker.planning.calls.dispatch import ACTIVE, DECLINED, Rule
from stoker.planning.calls.survey import Survey
from stoker.planning.patches import LibraryCode, library_code
from stoker.planning.refusals import NoPlan
from stoker.transport.pool import memory_of


def tensor_rules(survey: Survey) -> dict[str, tuple[Any, Rule]]:
    """Returns the rules for the transforms that were found, by their titles."""
    kinds = set(map(type, survey.transforms))
    # The method that transforms one input has been public since torchvision 0.21.
    candidates = [
        (v2.MixUp, v2.MixUp, "transform", _mix_up),
        (v2.CutMix, v2.CutMix, "transform", _cut_mix),
        (v2.Normalize, v2.functional, "normalize_image", _normalize),
    ]
    rules: dict[str, tuple[Any, Rule]] = {}
    for kind, owner, name, rule in candidates:
        if kind in kinds and name in vars(owner):
            with contextlib.suppress(NoPlan):
                code = library_code(((owner, name),), (kind, torch.Tensor))
                rules[kind.__name__] = vars(owner)[name], functools.partial(_checked, rule, code)
    return rules


def _checked(rule: Rule, code: LibraryCode, /, *arguments: Any, **keywords: Any) -> Any:
    if _torch.function_modes() or _torch.keeps_tv_tensors() or not code.is_unchanged():
        return DECLINED
    try:
        return rule(*arguments, **keywords)
    except TypeError:  # The original says what is wrong with these arguments.
        return DECLINED


def _new_like(transform: Any, images: Any, params: Any) -> torch.Tensor | None:
    """Returns pooled memory for the mixed images, unless this input is anything else."""
    if type(transform) not in (v2.MixUp, v2.CutMix) or "_check_image_or_video" in vars(transform):
        return None
    if not is_plain(images) or images is params["labels"] or images.dtype is not torch.float32:
        return None
    if images.ndim != 4 or len(images) != params["batch_size"] or min(images.shape) < 2:
        return None
    dispatcher = ACTIVE.get()
    if dispatcher is None or not images.is_contiguous():
        return None
    return dispatcher.pool.tensor(images.shape, torch.float32)


def _mix_up(transform: Any, images: Any, params: Any, /) -> Any:
    if (out := _new_like(transform, images, params)) is None:
        return DECLINED
    rows, mixed = (memory_of(x).view(np.float32).reshape(len(x), -1) for x in (images, out))
    output.mix_up(rows, params["lam"], mixed)
    return out


def _cut_mix(transform: Any, images: Any, params: Any, /) -> Any:
    if (out := _new_like(transform, images, params)) is None:
        return DECLINED
    left, top, right, bottom = params["box"]
    box, source = (x[..., top:bottom, left:right] for x in (out.copy_(images), images))
    box[1:] = source[:-1]
    box[0] = source[-1]
    return out


def _normalize(image: Any, /, mean: Any, std: Any, inplace: Any = False) -> Any:
    """Repeats the three values along a row, as torch is slow where the channels are last."""
    if type(image) is tv_tensors.Image and not image.requires_grad:
        image = image.as_subclass(torch.Tensor)
    if not is_plain(image) or image.dtype is not torch.float32 or inplace is not False:
        return DECLINED
    if image.ndim != 3 or len(image) != 3 or min(image.shape) < 2:
        return DECLINED
    are_floats = all(
        type(x) in (list, tuple) and [*map(type, x)] == [float] * 3 for x in (mean, std)
    )
    if not (are_floats and all(std) and (pixels := image.permute(1, 2, 0)).is_contiguous()):
        return DECLINED
    height, width, _ = pixels.shape
    means, stds = torch.tensor([mean, std], dtype=torch.float32, device="cpu").repeat(1, width)
    out = torch.empty_like(image)
    rows = out.permute(1, 2, 0).view(height, -1)
    torch.sub(pixels.view(height, -1), means, out=rows).div_(stds)
    return out
