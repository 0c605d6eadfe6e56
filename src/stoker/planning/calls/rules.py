"""The rule for torchvision's transforms, and the choice of all the rules on images.

Each rule takes and gives real images and tensors.
"""

import contextlib
import functools
from typing import Any

import torch
from torchvision import transforms
from torchvision.transforms import functional

from stoker import _torch
from stoker.planning.caching.trace import Rest, Split
from stoker.planning.calls.arrays import array_rules
from stoker.planning.calls.dispatch import DECLINED, Rule
from stoker.planning.calls.pillow_rules import DEFINITIONS, MIN_PIXELS, PillowRule, is_plain
from stoker.planning.calls.survey import Survey
from stoker.planning.refusals import NoPlan
from stoker.planning.vision.pipeline import Pipeline, is_known
from stoker.planning.vision.random_sources import OneAtATime
from stoker.planning.vision.steps import for_user
from stoker.planning.vision.watch import check_circumstances, flatten, is_compose, walk

# A transform that changes more often in an epoch would spend longer on probes than it gains.
_MAX_COMPILES = 4


class TransformRule:
    """Stands in for one of torchvision's transforms, or for a `Compose`."""

    def __init__(self, transform: Any, skipped: int = 0) -> None:
        """The first `skipped` steps of a `Compose` are left out."""
        self._transform = transform
        self._skipped = skipped
        #: By the number of channels of the image that they take.
        self._pipelines: dict[int, Pipeline] = {}
        self._compiles = 0

    def pipeline(self, channels: int) -> Pipeline | None:
        """Returns the transform as it is now, compiled, or None if no kernel would help it."""
        pipeline = self._pipelines.get(channels)
        if (pipeline is not None and not pipeline.pays) or _torch.function_modes():
            return None
        try:
            check_circumstances()
            if not (pipeline and pipeline.code.is_unchanged() and pipeline.watch.is_unchanged()):
                if self._compiles == _MAX_COMPILES:
                    return None
                self._compiles += 1
                pipeline = Pipeline(
                    self._transform, channels, collated=False, skipped=self._skipped
                )
                self._pipelines[channels] = pipeline
        except Exception:  # It may lack an option, say, and then fails by itself if it is called.
            return None
        return pipeline if pipeline.pays else None

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 1 or keywords:
            return DECLINED
        (value,) = arguments
        pipeline = self.pipeline(1 if is_plain(value) and value.mode == "L" else 3)
        if pipeline is None or not pipeline.steps[0].accepts(value):
            return DECLINED
        return for_user(pipeline.run(value, pipeline.steps, self._rng))

    @functools.cached_property
    def _rng(self) -> OneAtATime:
        return OneAtATime(torch.default_generator)


def transform_rules(found: list[Any]) -> tuple[list[tuple[Any, Rule]], list[Pipeline]]:
    """Returns a rule for each known transform, and the pipelines that no other one includes."""
    rules = [(each, TransformRule(each)) for each in found if is_compose(each) or is_known(each)]
    included: set[int] = set()
    pipelines = []
    for transform, rule in rules:
        if id(transform) not in included and (pipeline := rule.pipeline(3)) is not None:
            pipelines.append(pipeline)
            members = [member for member, _ in flatten(transform)]
            included.update(map(id, walk(transform) if pipeline.is_fused else members))
    return [*rules], pipelines


def split_rules(splits: list[Split]) -> list[tuple[Any, Rule]]:
    """Returns the rules for the two parts of each `Compose` that the cache may split."""
    return [
        (
            part,
            TransformRule(part.whole, part.skipped) if type(part) is Rest else TransformRule(part),
        )
        for split in splits
        for part in split.parts
    ]


def function_rules(survey: Survey) -> dict[str, tuple[Any, Rule]]:
    """Returns the rules for the library functions that may be called, by their titles."""
    rules: dict[str, tuple[Any, Rule]] = {}
    for definition in DEFINITIONS:
        if definition.cue in survey.names:
            with contextlib.suppress(NoPlan):
                rule = PillowRule(definition)
                owner = definition.owner.__name__.rpartition(".")[2]
                rules[f"{owner}.{definition.name}"] = rule.original, rule
    original = functional.to_tensor
    converter = TransformRule(transforms.ToTensor())

    def to_tensor(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 1 or not is_plain(image := arguments[0]):
            return DECLINED
        if image.width * image.height < MIN_PIXELS or functional.to_tensor is not original:
            return DECLINED
        return converter(image, **keywords)

    if "to_tensor" in survey.names and converter.pipeline(3) is not None:
        rules["to_tensor"] = original, to_tensor
    with contextlib.suppress(NoPlan):
        rules |= array_rules(survey)
    return rules
