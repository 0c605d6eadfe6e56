"""`WorkerReport`, which a worker sends along with each batch."""

from collections.abc import Callable
from typing import Literal, TypedDict

from stoker._types import Indices
from stoker.diagnostics.stats import CacheUse
from stoker.fetching import digests
from stoker.fetching.worker_state import WorkerState
from stoker.transport.remote_errors import RemoteError

#: How a resumed dataset differed from the saved one. A map-style one's batches were "redone". A
#: stream was "replayed" from its start, "restored" from its own state, or "shared" a generator
#: with the training loop.
Divergence = Literal["redone", "replayed", "restored", "shared"]


class _Basics(TypedDict):
    """The keys that every report has."""

    #: The time that the batch took, and the part of it that was collation.
    seconds: float
    collate_seconds: float
    #: Whether a compiled plan made the batch.
    is_compiled: bool


class WorkerReport(_Basics, total=False):
    """What a worker has to say about one batch. Most reports have only the basic keys."""

    #: What has changed in the worker's state. The main process adds `state`, the merged result.
    state_changes: WorkerState
    state: WorkerState
    #: For a stream, the positions of its samples in this worker's pass.
    indices: Indices
    #: Positions in the batch, with each sample's seconds.
    slow: list[tuple[int, float]]
    #: Positions in the batch, with each sample's error. One that killed a worker has None.
    skipped: list[tuple[int, Exception | RemoteError | None]]
    #: Whether every sample was skipped.
    is_empty: bool
    #: Why a compiled plan left the batch to the dataset's own code.
    fallback: str
    cache_use: CacheUse

    # The rest is for `DataChecks`.
    #: That concurrent samples have drawn from the same generators.
    has_concurrent_draws: bool
    #: The name of a generator of which every worker draws from the same copy.
    copied_generator: str
    #: The name of one that was made after `seed=` had looked for them.
    unseeded_generator: str
    #: The name of one that was made too late to be given its saved state.
    unrestored_generator: str
    divergence: Divergence
    #: Checksums of a stream's first samples, and whether the stream may split itself by worker.
    stream_digest: digests.Digest
    may_be_split: bool


#: The length of a report that has nothing but the basic keys.
BASICS_ONLY = len(_Basics.__annotations__)

#: Adds to each of a worker's reports.
ReportHook = Callable[[WorkerReport], None]
