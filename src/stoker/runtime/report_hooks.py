"""What a worker process adds to its reports, so that the trainer can see a trap or an error."""

from typing import Any

from stoker import _torch
from stoker.fetching import datapipes, digests
from stoker.fetching.fetchers import FetchSpec
from stoker.randomness.discovered import DiscoveredGenerators
from stoker.randomness.generators import States
from stoker.transport.remote_errors import RemoteError


class CopiedGenerators:
    """Names a generator that is drawn from in the state in which every worker inherited it."""

    def __init__(self, recipe: FetchSpec, held: DiscoveredGenerators, inherited: States) -> None:
        self._recipe, self._held = recipe, held
        self._unmoved = {
            name: state
            for name, state in inherited.items()
            if name in held and held[name].read() == state
        }

    def __call__(self, report: dict[str, Any]) -> None:
        if not self._unmoved:
            return
        for name, state in report.get("mark", {}).get("generators", {}).items():
            if self._unmoved.get(name, state) == state:
                continue
            # A stream may shuffle alike in all workers on purpose, and then take its share.
            is_meant = name in self._held.direct and _may_be_split(self._recipe.dataset)
            if self._held[name].continues(self._unmoved.pop(name), state) and not is_meant:
                report["copied"] = name


class StreamDigest:
    """Reports on a stream's first samples, once."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._digest: digests.Digest = []
        self._is_ready = False

    def observe(self, samples: list[Any], ended: bool) -> bool:
        self._digest += map(digests.of_sample, samples[: digests.SAMPLES - len(self._digest)])
        self._is_ready = ended or len(self._digest) == digests.SAMPLES
        return not self._is_ready

    def __call__(self, report: dict[str, Any]) -> None:
        if self._is_ready:
            report["digest"], self._is_ready = (self._digest, _may_be_split(self._dataset)), False


def pack_errors(worker: int, report: dict[str, Any]) -> None:
    if skipped := report.get("skipped"):
        report["skipped"] = [
            (p, None if error is None else RemoteError.capture(error, worker))
            for p, error in skipped
        ]


def _may_be_split(dataset: Any) -> bool:
    return _torch.WorkerInfo.consulted or datapipes.is_iter_pipe(dataset)
