"""Compiling a dataset's `transform` into fused runs, with the user's own code between them."""

import contextlib
import copy
import inspect
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from PIL import Image
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

from stoker.diagnostics.explanation import Step
from stoker.planning.attributes import module_of
from stoker.planning.patches import LibraryCode, combined
from stoker.planning.programs.pixel_arrays import Kind
from stoker.planning.refusals import NoPlan
from stoker.planning.vision import lookup
from stoker.planning.vision.libraries import of_conversions
from stoker.planning.vision.presets import PRESETS, parts_of
from stoker.planning.vision.random_sources import OneAtATime
from stoker.planning.vision.stages.base import STAGES, Form, Input
from stoker.planning.vision.stages.containers import stage_for
from stoker.planning.vision.stages.erasing import RandomErasing
from stoker.planning.vision.steps import AsWritten, Fused
from stoker.planning.vision.watch import (
    Position,
    Watch,
    after,
    check_untouched,
    flatten,
    is_compose,
    is_untouched,
    members_of,
    walk,
)

# torchvision's transforms that run no code of the user's, and do not read an image's `info`.
_BLIND = {
    *("AugMix", "Compose", "RandomPerspective"),
    *(kind.__name__ for kind in STAGES),
}
_PADDING = ("CenterCrop", "Pad", "RandomCrop")
_TO_TENSOR = (transforms.ToTensor, v2.ToTensor)


class Pipeline:
    """A transform as a list of `steps`, each of which is fused or is called as written."""

    def __init__(
        self,
        transform: Any,
        channels: int,
        *,
        collated: bool,
        skipped: int = 0,
        kind: Kind = Kind.IMAGE,
    ) -> None:
        """Compiles a transform, or a `Compose` without its first `skipped` steps.

        `collated` says that the result goes to default collation, and not to the user's code.
        It raises `NoPlan` if its first step is not one that is fused for this `kind` of value.
        """
        originals = [
            (member, position)
            for member, position in flatten(transform)
            if not skipped or position[-1][1] >= skipped
        ]
        self.channels = channels
        watched = [t for t in walk(transform) if is_known(t) or is_compose(t) or _is_blind(t)]
        codes = [of_conversions()]
        #: The `ToPILImage` that is left out, as the stages read an array's pixels where they are.
        to_pillow = []
        form = Form.PILLOW
        if kind is not Kind.IMAGE and _is_to_pillow(originals[0][0]):
            to_pillow.append(originals.pop(0)[0])
            codes.append(check_untouched(to_pillow[0]))
        elif kind is Kind.TENSOR:
            form = Form.BYTE_TENSOR
        elif kind is Kind.OTHER or (kind is Kind.ARRAY and type(originals[0][0]) not in _TO_TENSOR):
            raise NoPlan("a transform of these values is batched if it begins with ToPILImage()")
        for each in watched:
            with contextlib.suppress(NoPlan):  # Then it is called, so nothing is bypassed.
                codes.append(check_untouched(each))
        #: The library code that it bypasses, or relies on to have no effects.
        self.code: LibraryCode = combined(*dict.fromkeys(codes))
        written: dict[int, str] = {}
        # Leaving one transform as written changes what its neighbours are given, so start again.
        while True:
            try:
                self.steps = _compile(originals, Input(form, channels), written, collated)
                break
            except _Leave as leave:
                written[leave.place] = leave.why
        if self.converts_first:
            self.steps[0].transforms[:0] = copy.deepcopy(to_pillow)  # type: ignore[union-attr]
        kept = [each for place, (each, _) in enumerate(originals) if place not in written]
        fused = {id(inner): inner for each in kept + to_pillow for inner in walk(each)}
        #: The `id` of each of the user's transform objects that a stage stands in for.
        self.fused_ids = set(fused)
        called = [each for each in watched if id(each) not in fused and not is_compose(each)]
        self.watch = Watch(transform, [*fused.values()], called)
        #: Whether it is quicker than the transform on an image that is already Pillow's.
        self.pays = any(isinstance(step, Fused) and step.pays_alone for step in self.steps)

    @property
    def is_fused(self) -> bool:
        return all(isinstance(step, Fused) for step in self.steps)

    @property
    def converts_first(self) -> bool:
        """Whether the image is a tensor before any step runs as written."""
        return any(isinstance(s, Fused) and s.gives is not Form.PILLOW for s in self.steps[:1])

    @property
    def computes(self) -> bool:
        """Whether any stage computes pixels, and does not only move the window."""
        runs = [step for step in self.steps if isinstance(step, Fused)]
        return any(stage.computes for run in runs for stage, _ in run.stages)

    def why_not_fused(self) -> str:
        """Returns the reason for each transform that is left as written."""
        left = [step for step in self.steps if isinstance(step, AsWritten)]
        return "; ".join(f"{name_of(step.transform)}: {step.why}" for step in left)

    def run(self, value: Any, steps: list[Fused | AsWritten], rng: OneAtATime) -> Any:
        """Applies `steps`, which may lack the first ones. Notices a change made by user code."""
        for step in steps:
            value = step(value, rng)
            if isinstance(step, Fused) or step.is_blind or _is_last(step.position):
                continue
            if not self.watch.is_unchanged():
                for transform in after(step.position):
                    value = transform(value)
                break
        return value

    def describe(self) -> list[Step]:
        """Returns a line of `explain()` for each step."""
        return [
            Step(" + ".join(map(name_of, step.transforms)), "fused")
            if isinstance(step, Fused)
            else Step(name_of(step.transform), f"as written ({step.why})")
            for step in self.steps
        ]


def _is_to_pillow(transform: Any) -> bool:
    return type(transform) in (transforms.ToPILImage, v2.ToPILImage) and transform.mode is None


def _is_last(position: Position) -> bool:
    return all([place + 1 >= len(members) for members, place in position])


class _Leave(Exception):
    def __init__(self, place: int, why: str) -> None:
        self.place = place
        self.why = why


def _compile(
    originals: list[tuple[Any, Position]], given: Input, written: dict[int, str], collated: bool
) -> list[Fused | AsWritten]:
    """Assumes that the user's code keeps an image's form. A run checks that for every sample."""
    steps: list[Fused | AsWritten] = []
    form, channels = given
    last_written = max(written, default=-1)
    for place, (transform, position) in enumerate(originals):
        if place in written:
            _check_worthwhile(steps, place)
            steps.append(AsWritten(transform, written[place], position, _is_blind(transform)))
            if lookup.is_pointwise(transform):
                form = lookup.likely_form_after(transform, form)
            elif type(transform) in PRESETS:
                form = Form.TENSOR
            elif type(transform).__name__ == "ToPILImage":
                form = Form.PILLOW
        else:
            run = steps[-1] if steps else None
            if not isinstance(run, Fused):
                steps.append(run := Fused(form, form, channels))
            try:
                _extend(run, transform, channels, unseen=collated and place > last_written)
            except NoPlan as reason:
                raise _Leave(place, str(reason)) from None
            form = run.gives
        if type(transform).__name__ == "Grayscale" and is_known(transform):
            channels = transform.num_output_channels
    return steps


def _extend(run: Fused, transform: Any, channels: int, *, unseen: bool) -> None:
    """`unseen` says that no code of the user's comes later."""
    if not is_known(transform):
        if is_compose(transform):
            check_untouched(transform)
        raise NoPlan(_unknown(transform))
    code = check_untouched(transform)
    for member in walk(transform):
        if member is not transform and not (type(member) in STAGES or is_compose(member)):
            raise NoPlan(f"it holds {name_of(member)}: {_unknown(member)}")
    if run.takes is Form.TENSOR:
        raise NoPlan("its input is no longer bytes")
    if run.takes is Form.BYTE_TENSOR and not unseen:
        raise NoPlan("the code around it may depend on the tensor's strides")
    try:
        transform = copy.deepcopy(transform)
    except Exception as error:
        raise NoPlan("it holds something that cannot be copied") from error
    run.transforms.append(transform)
    if type(transform) not in PRESETS:
        _add_part(run, transform, channels, unseen=unseen)
        return
    if run.gives is not Form.PILLOW:
        raise NoPlan("on a tensor it is torch's own code")
    for part in parts_of(transform, code):
        check_untouched(part)
        _add_part(run, part, channels, unseen=unseen)


def _add_part(run: Fused, transform: Any, channels: int, *, unseen: bool) -> None:
    """Adds one stage, or one step of the lookup table."""
    if run.erases and type(transform).__name__ not in ("RandomErasing", "ToPureTensor"):
        raise NoPlan("it comes after RandomErasing")
    if lookup.is_pointwise(transform):
        run.gives = lookup.form_after(transform, run.gives)
        run.pointwise.append(transform)
        kinds = [Image.Image] if run.takes is Form.PILLOW else [torch.Tensor, tv_tensors.Image]
        run.lookups = {kind: lookup.Lookup(run.pointwise, channels, kind) for kind in kinds}
    else:
        # Padding floats with zeros is padding their bytes so, if those bytes become zeros.
        pads_bytes = type(transform).__name__ in _PADDING and all(
            each.keeps_zero for each in run.lookups.values()
        )
        form = min(run.gives, Form.BYTE_TENSOR) if pads_bytes else run.gives
        stage = stage_for(transform, Input(form, channels))
        if type(stage) is RandomErasing:
            if any(each.dtype is not torch.float32 for each in run.lookups.values()):
                raise NoPlan("it is fused only on float32")
            run.erases = True
        elif run.gives is not Form.PILLOW and not unseen:
            # After a flip or a crop, a tensor's strides are torch's own affair.
            raise NoPlan("on a tensor it is torch's own code; put it before the conversion")
        run.stages.append((stage, transform))
        if run.takes is not Form.PILLOW and not run.lookups:
            run.lookups = {
                k: lookup.Lookup([], channels, k) for k in (torch.Tensor, tv_tensors.Image)
            }


def _check_worthwhile(steps: list[Fused | AsWritten], place: int) -> None:
    """Between two calls of user code, a crop or a flip is cheaper than leaving Pillow for it."""
    if len(steps) > 1 and isinstance(run := steps[-1], Fused) and not run.pays:
        raise _Leave(place - 1, "alone between other code, it is quicker so")


def is_known(transform: Any) -> bool:
    return type(transform) in STAGES or type(transform) in PRESETS or lookup.is_pointwise(transform)


def _is_blind(transform: Any) -> bool:
    kind = type(transform)
    if kind.__name__ not in _BLIND or not module_of(transform).startswith("torchvision."):
        return False
    is_opaque = kind.__name__ in ("Compose", "RandomApply") and not members_of(transform)
    return not is_opaque and is_untouched(transform) and all(map(_is_blind, members_of(transform)))


def name_of(transform: Any) -> str:
    is_function = type(transform) in (FunctionType, BuiltinFunctionType, MethodType)
    return getattr(transform if is_function else type(transform), "__name__", "a method")


def _unknown(transform: Any) -> str:
    kind = type(transform)
    subject = getattr(transform, "lambd", transform) if kind.__name__ == "Lambda" else transform
    if not inspect.isfunction(subject):
        if module_of(transform).startswith("torchvision."):
            return "it has no kernel"
        subject = inspect.getattr_static(
            kind, "forward" if hasattr(kind, "forward") else "__call__", None
        )
    if code := getattr(subject, "__code__", None):
        return f"{Path(code.co_filename).name}:{code.co_firstlineno} is not a known transform"
    return "it is not a known transform"
