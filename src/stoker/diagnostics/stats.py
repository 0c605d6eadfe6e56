"""What `DataLoader.stats()` returns, and the running totals behind it."""

import html
import math
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

from stoker._types import Index

#: How many of an epoch's slowest samples are kept.
SLOWEST_COUNT = 5


@dataclass(frozen=True, repr=False)
class Stats:
    """One epoch's figures so far, as `DataLoader.stats()` returns them. It prints as a table.

    Attributes:
        samples: The samples delivered.
        batches: The batches delivered.
        wait_seconds: The time that the training loop spent inside `iter()` and `next()`.
        wall_seconds: The time from `iter()` to the end of the latest `next()`.
        stage_seconds: The time for `"read"` and `"collate"`, summed over the workers, and for
            `"receive"` and `"deliver"` in the main process.
        slowest: Up to five pairs of an index and seconds, slowest first, among the samples that
            were made one by one.
        restarts: How many workers died and were replaced.
        skipped: The indices that `skip_errors` left out.
        skip_reasons: The error of each skipped index, as text.
        cache_hits: The reads that `cache=` answered.
        cache_misses: The reads that it could not answer.
        cache_saved_seconds: The time that those answers first took to make, summed over workers.
        cache_bytes: How much of the cache is in use.
        worker_memory: The private bytes of each worker process.
        compiled_batches: The batches that a compiled plan made.
        fallbacks: How many batches the plan left to the dataset's own code, by the reason.

    Example:
        >>> loader = DataLoader(range(10), batch_size=4)
        >>> batches = list(loader)
        >>> loader.stats().samples, loader.stats().batches
        (10, 3)
    """

    samples: int = 0
    batches: int = 0
    wait_seconds: float = 0.0
    wall_seconds: float = 0.0
    stage_seconds: dict[str, float] = field(default_factory=dict)
    slowest: list[tuple[Index, float]] = field(default_factory=list)
    restarts: int = 0
    skipped: list[Index] = field(default_factory=list)
    skip_reasons: list[str] = field(default_factory=list)
    cache_hits: int = 0
    cache_misses: int = 0
    worker_memory: list[int] = field(default_factory=list)
    compiled_batches: int = 0
    fallbacks: dict[str, int] = field(default_factory=dict)
    cache_saved_seconds: float = 0.0
    cache_bytes: int = 0

    __module__ = "stoker"

    @property
    def wait_fraction(self) -> float:
        """The share of the time that the training loop waited for the loader."""
        return self.wait_seconds / self.wall_seconds if self.wall_seconds else 0.0

    @property
    def samples_per_second(self) -> float:
        """The samples delivered, divided by `wall_seconds`."""
        return self.samples / self.wall_seconds if self.wall_seconds else 0.0

    def as_dict(self) -> dict[str, float]:
        """Returns the figures as flat numbers for a logger, under the same keys in every epoch."""
        names = ["samples", "batches", "samples_per_second", "wait_seconds", "wall_seconds"]
        names += ["wait_fraction", "restarts", "cache_hits", "cache_misses", "compiled_batches"]
        names += ["cache_saved_seconds", "cache_bytes"]
        return {
            **{name: getattr(self, name) for name in names},
            **{f"{stage}_seconds": self.stage_seconds.get(stage, 0.0) for stage in _STAGES},
            "fallback_batches": sum(self.fallbacks.values()),
            "skipped": len(self.skipped),
            "slowest_seconds": self.slowest[0][1] if self.slowest else 0.0,
            "worker_memory_bytes": sum(self.worker_memory),
        }

    def __repr__(self) -> str:
        return "\n".join(f"{name:<14}{text}" for name, text in self._rows())

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align: left">{1}</{0}>'.format
        rows = (cell("th", name) + cell("td", html.escape(text)) for name, text in self._rows())
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"

    def _rows(self) -> list[tuple[str, str]]:
        waited = f"{format_duration(self.wait_seconds)} of {format_duration(self.wall_seconds)}"
        rate = f"{self.samples_per_second:,.0f} a second"
        stages = [f"{stage} {format_duration(s)}" for stage, s in self.stage_seconds.items() if s]
        lookups = self.cache_hits + self.cache_misses
        cache = (
            f"{self.cache_hits:,} hits in {lookups:,} reads saved "
            f"{format_duration(self.cache_saved_seconds)}, {format_size(self.cache_bytes)} in use"
        )
        skipped = ", ".join(map(repr, self.skipped[:SLOWEST_COUNT]))
        if len(self.skipped) > SLOWEST_COUNT:
            skipped += ", …"
        fallbacks = [f"{count:,} ({reason})" for reason, count in self.fallbacks.items()]
        rows = {
            "waited": f"{self.wait_fraction:.0%} of the time ({waited})",
            "samples": f"{self.samples:,} in {self.batches:,} batches, {rate}",
            "compiled": f"{self.compiled_batches:,} batches" if self.compiled_batches else "",
            "fell back": ", ".join(fallbacks),
            "stages": ", ".join(stages),
            "slowest": ", ".join(f"{index!r} ({format_duration(s)})" for index, s in self.slowest),
            "cache": cache if lookups else "",
            "worker memory": ", ".join(f"{size / 2**20:,.0f} MiB" for size in self.worker_memory),
            "restarts": str(self.restarts or ""),
            "skipped": f"{len(self.skipped):,}: {skipped}" if skipped else "",
        }
        return [(name, text) for name, text in rows.items() if text]


_STAGES = ("read", "collate", "receive", "deliver")


def format_duration(seconds: float) -> str:
    """Returns a time as text, in seconds, milliseconds or microseconds."""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:,.{1 if seconds * scale < 100 else 0}f} {unit}"


def format_size(size: float) -> str:
    """Returns a number of bytes as text, in powers of 1,000."""
    power = min(int(math.log10(max(float(f"{size:.3g}"), 1))) // 3, 4)
    return f"{size / 1000**power:.3g} {('B', 'KB', 'MB', 'GB', 'TB')[power]}"


class CacheUse(NamedTuple):
    """What some reads of the cache came to."""

    hits: int
    misses: int
    saved_seconds: float
    #: By the description of what is kept, the bytes of the entries that were wanted.
    needs: dict[str, int]
    #: The bytes in use afterwards.
    used: int


class StatsAccumulator:
    """The running totals of one epoch, from which `snapshot` makes a `Stats`."""

    def __init__(self) -> None:
        self.latest_time = perf_counter()
        self.start_time = self.latest_time
        self.samples = 0
        self.batches = 0
        self.restarts = 0
        self.compiled_batches = 0
        self.fallbacks: dict[str, int] = {}
        self.cache_hits = 0
        self.cache_misses = 0
        self.cache_saved_seconds = 0.0
        self.cache_bytes = 0
        self.cache_needs: dict[str, int] = {}
        self.wait_seconds = 0.0
        self.fetch_seconds = 0.0
        self.collate_seconds = 0.0
        self.receive_seconds = 0.0
        self.deliver_seconds = 0.0
        self.slowest: list[tuple[Index, float]] = []
        self.skipped: list[tuple[Index, str]] = []
        self.worker_memory: list[int] = []

    def add_slow_samples(self, samples: list[tuple[Index, float]]) -> None:
        """Merges pairs of an index and seconds into the list of the slowest samples."""
        self.slowest = sorted(self.slowest + samples, key=lambda sample: -sample[1])[:SLOWEST_COUNT]

    def add_cache_use(self, use: CacheUse) -> None:
        """Adds a batch's reads of the cache."""
        self.cache_hits += use.hits
        self.cache_misses += use.misses
        self.cache_saved_seconds += use.saved_seconds
        self.cache_bytes = use.used
        for what, size in use.needs.items():
            self.cache_needs[what] = self.cache_needs.get(what, 0) + size

    def snapshot(self) -> Stats:
        """Returns a copy of the totals as they are now."""
        stages = (
            self.fetch_seconds - self.collate_seconds,
            self.collate_seconds,
            self.receive_seconds,
            self.deliver_seconds,
        )
        return Stats(
            samples=self.samples,
            batches=self.batches,
            wait_seconds=self.wait_seconds,
            wall_seconds=self.latest_time - self.start_time,
            stage_seconds=dict(zip(_STAGES, stages, strict=True)),
            slowest=self.slowest.copy(),
            restarts=self.restarts,
            skipped=[index for index, _ in self.skipped],
            skip_reasons=[reason for _, reason in self.skipped],
            cache_hits=self.cache_hits,
            cache_misses=self.cache_misses,
            cache_saved_seconds=self.cache_saved_seconds,
            cache_bytes=self.cache_bytes,
            worker_memory=self.worker_memory.copy(),
            compiled_batches=self.compiled_batches,
            fallbacks=self.fallbacks.copy(),
        )
