"""What `DataLoader.stats()` returns, and the running totals behind it."""

import html
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

#: How many of an epoch's slowest samples are kept.
SLOWEST = 5


@dataclass(frozen=True, repr=False)
class Stats:
    """One epoch's figures, as far as it has got. Print it, or log `as_dict()`."""

    #: Delivered so far.
    samples: int = 0
    batches: int = 0
    #: Spent by the training loop inside `iter()` and `next()`.
    wait_seconds: float = 0.0
    #: From `iter()` to the end of the latest `next()`.
    wall_seconds: float = 0.0
    #: By stage, summed over the workers.
    stage_seconds: dict[str, float] = field(default_factory=dict)
    #: Indices and seconds, slowest first, among the samples that were made one by one.
    slowest: list[tuple[Any, float]] = field(default_factory=list)
    #: Workers that were replaced.
    restarts: int = 0
    #: The indices that `skip_errors` left out, and for each of them the reason.
    skipped: list[Any] = field(default_factory=list)
    skip_reasons: list[str] = field(default_factory=list)
    cache_hits: int = 0
    cache_misses: int = 0
    #: The private bytes of each worker process.
    worker_memory: list[int] = field(default_factory=list)

    __module__ = "stoker"

    @property
    def wait_fraction(self) -> float:
        """The share of the time that the training loop waited for the loader."""
        return self.wait_seconds / self.wall_seconds if self.wall_seconds else 0.0

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.wall_seconds if self.wall_seconds else 0.0

    def as_dict(self) -> dict[str, float]:
        """Numbers only, under the same keys in every epoch."""
        names = ["samples", "batches", "samples_per_second", "wait_seconds", "wall_seconds"]
        names += ["wait_fraction", "restarts", "cache_hits", "cache_misses"]
        return {
            **{name: getattr(self, name) for name in names},
            **{f"{stage}_seconds": self.stage_seconds.get(stage, 0.0) for stage in _STAGES},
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
        waited = f"{duration(self.wait_seconds)} of {duration(self.wall_seconds)}"
        rate = f"{self.samples_per_second:,.0f} a second"
        stages = [f"{stage} {duration(s)}" for stage, s in self.stage_seconds.items() if s]
        lookups = self.cache_hits + self.cache_misses
        skipped = ", ".join(map(repr, self.skipped[:SLOWEST])) + ", …" * (
            len(self.skipped) > SLOWEST
        )
        rows = {
            "waited": f"{self.wait_fraction:.0%} of the time ({waited})",
            "samples": f"{self.samples:,} in {self.batches:,} batches, {rate}",
            "stages": ", ".join(stages),
            "slowest": ", ".join(f"{index!r} ({duration(s)})" for index, s in self.slowest),
            "cache": f"{self.cache_hits:,} hits in {lookups:,} reads" if lookups else "",
            "worker memory": ", ".join(f"{size / 2**20:,.0f} MiB" for size in self.worker_memory),
            "restarts": str(self.restarts or ""),
            "skipped": f"{len(self.skipped):,}: {skipped}" if skipped else "",
        }
        return [(name, text) for name, text in rows.items() if text]


_STAGES = ("read", "collate", "receive", "deliver")


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:,.{1 if seconds * scale < 100 else 0}f} {unit}"


class StatsAccumulator:
    def __init__(self) -> None:
        self.began = self.latest = perf_counter()
        self.samples = self.batches = self.restarts = self.cache_hits = self.cache_misses = 0
        self.waiting = self.fetching = self.collating = self.receiving = self.delivering = 0.0
        self.slowest: list[tuple[Any, float]] = []
        self.skipped: list[tuple[Any, str]] = []
        self.worker_memory: list[int] = []

    def note_slow(self, samples: list[tuple[Any, float]]) -> None:
        self.slowest = sorted(self.slowest + samples, key=lambda sample: -sample[1])[:SLOWEST]

    def stats(self) -> Stats:
        stages = self.fetching - self.collating, self.collating, self.receiving, self.delivering
        return Stats(
            samples=self.samples,
            batches=self.batches,
            wait_seconds=self.waiting,
            wall_seconds=self.latest - self.began,
            stage_seconds=dict(zip(_STAGES, stages, strict=True)),
            slowest=self.slowest.copy(),
            restarts=self.restarts,
            skipped=[index for index, _ in self.skipped],
            skip_reasons=[reason for _, reason in self.skipped],
            cache_hits=self.cache_hits,
            cache_misses=self.cache_misses,
            worker_memory=self.worker_memory.copy(),
        )
