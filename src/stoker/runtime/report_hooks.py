"""What a worker process adds to its reports, for `DataChecks` and for `skip_errors`."""

from stoker import _torch
from stoker._types import Sample, UserDataset
from stoker.fetching import datapipes, digests
from stoker.fetching.report import WorkerReport
from stoker.randomness.discovered import DiscoveredGenerators
from stoker.randomness.generators import GeneratorStates
from stoker.transport.remote_errors import RemoteError


class CopiedGenerators:
    """Names a generator that is drawn from in the state in which every worker inherited it."""

    def __init__(
        self, dataset: UserDataset, held: DiscoveredGenerators, inherited: GeneratorStates
    ) -> None:
        self._dataset = dataset
        self._held = held
        self._unmoved = {
            name: state
            for name, state in inherited.items()
            if name in held and held[name].read() == state
        }

    def __call__(self, report: WorkerReport) -> None:
        if not self._unmoved:
            return
        for name, state in report.get("state_changes", {}).get("generators", {}).items():
            if self._unmoved.get(name, state) == state:
                continue
            # A stream may shuffle alike in all workers on purpose, and then take its share.
            is_meant = name in self._held.direct and _may_be_split(self._dataset)
            if self._held[name].continues(self._unmoved.pop(name), state) and not is_meant:
                report["copied_generator"] = name


class StreamDigest:
    """Reports checksums of a stream's first samples, once."""

    def __init__(self, dataset: UserDataset) -> None:
        self._dataset = dataset
        self._digest: digests.Digest = []
        self._is_ready = False

    def observe(self, samples: list[Sample], ended: bool) -> bool:
        """Takes a batch's samples, and returns whether more are wanted."""
        self._digest += map(digests.of_sample, samples[: digests.SAMPLES - len(self._digest)])
        self._is_ready = ended or len(self._digest) == digests.SAMPLES
        return not self._is_ready

    def __call__(self, report: WorkerReport) -> None:
        if self._is_ready:
            report["stream_digest"] = self._digest
            report["may_be_split"] = _may_be_split(self._dataset)
            self._is_ready = False


def pack_errors(worker: int, report: WorkerReport) -> None:
    """Replaces the errors of skipped samples with ones that can leave the process."""
    if skipped := report.get("skipped"):
        report["skipped"] = [
            (
                position,
                RemoteError.capture(error, worker) if isinstance(error, Exception) else error,
            )
            for position, error in skipped
        ]


def _may_be_split(dataset: UserDataset) -> bool:
    return _torch.WorkerInfo.consulted or datapipes.is_iter_pipe(dataset)
