"""Making a checked stage from a transform, also from a `RandomApply` around others."""

import itertools
from typing import Any

import numpy as np

from stoker.planning.refusals import NoPlan
from stoker.planning.vision import probes
from stoker.planning.vision.images import Images
from stoker.planning.vision.random_sources import RandomSource
from stoker.planning.vision.stages.base import STAGES, Batching, Form, Input, Params, Stage
from stoker.planning.vision.stages.options import chance, is_v2
from stoker.planning.vision.watch import check_untouched, flatten, members_of


def stage_for(transform: Any, given: Input) -> Stage:
    """Returns a stage that agrees with the installed transform, or raises `NoPlan`."""
    code = check_untouched(transform)
    stage = STAGES[type(transform)](transform, given)
    stage.given = given
    if given.form > stage.accepts:
        raise NoPlan("on a tensor it is torch's own code; put it before the conversion")
    if not probes.agrees(stage, transform, given, code):
        raise NoPlan("its kernel disagrees with the installed torchvision or Pillow")
    return stage


class RandomApply(Stage):
    """Holds stages that keep an image's size."""

    random = True
    computes = True
    keeps_size = True
    batching = Batching.DRAWS_IN_TURN

    def __init__(self, transform: Any, given: Input) -> None:
        self._chance = chance(transform.p)
        self._v2 = is_v2(transform)
        self._stages: list[Stage] = []
        if given.form is not Form.PILLOW or not members_of(transform):
            raise NoPlan("it is fused only around transforms of a Pillow image")
        for member, _ in itertools.chain(*map(flatten, members_of(transform))):
            if type(member) not in STAGES or not (stage := stage_for(member, given)).keeps_size:
                raise NoPlan(f"it holds {type(member).__name__}, which may change the size")
            self._stages.append(stage)
            self.repays_copies |= stage.repays_copies
            self.batching = min(self.batching, stage.batching)

    def draw(self, rng: RandomSource, height: int, width: int) -> Params:
        """Returns whether it is applied, and if so what each of its stages has drawn."""
        draw = rng.uniform(0, 1)
        if draw < self._chance or (draw == self._chance and not self._v2):
            return True, *[stage.draw(rng, height, width) for stage in self._stages]
        return (False,)

    def stack(self, drawn: list[Params]) -> Params:
        columns = zip(*[one[1:] for one in drawn if one[0]], strict=True)
        stacked = [stage.stack([*each]) for stage, each in zip(self._stages, columns, strict=False)]
        return np.array([one[0] for one in drawn]), *stacked

    def apply(self, images: Images, chosen: Any, *params: Params) -> None:
        def apply_stages(part: Images) -> None:
            for stage, own in zip(self._stages, params, strict=True):
                stage.apply(part, *own)

        images.apply_where(chosen, apply_stages)

    def probe_sizes(self) -> list[tuple[int, int]]:
        return [(23, 31), (25, 24)]
