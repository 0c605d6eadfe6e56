"""`PadCollate` against a `pad_sequence` collate, and the padding that each order needs."""

import gzip
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich import box
from rich.console import Group
from rich.table import Table
from torch.nn.utils.rnn import pad_sequence

import stoker
from benchmarks.race import fingerprint, seconds


def line_lengths(folder: Path | None) -> np.ndarray:
    """Words a line, of a gzipped text in `folder` or else made up."""
    if folder and (file := next(folder.glob("*.txt.gz"), None)):
        lines = gzip.decompress(file.read_bytes()).decode().splitlines()
        return np.array([len(line.split()) for line in lines if line.strip()])
    return np.random.default_rng(0).geometric(1 / 85, 2500)


def by_hand(batch: list[Any]) -> Any:
    padded = pad_sequence([torch.as_tensor(tokens) for tokens in batch], batch_first=True)
    return padded, torch.tensor([len(tokens) for tokens in batch])


def measure(folder: Path | None, rounds: int) -> Group:
    lengths = line_lengths(folder)
    style: dict[str, Any] = {"box": box.MARKDOWN, "title_justify": "left"}
    speed = Table(
        "Samples", "pad_sequence, µs", "PadCollate, µs", "Ratio", title="A batch of 64", **style
    )
    tensors = [torch.randint(30_000, (length,)) for length in np.tile(lengths, 8)]
    for name, samples in (("tensors", tensors), ("lists", [t.tolist() for t in tensors])):
        batches = [samples[start : start + 64] for start in range(0, len(samples), 64)]
        collates = by_hand, stoker.PadCollate(lengths=True)
        if len({repr([fingerprint(collate(b)) for b in batches]) for collate in collates}) > 1:
            raise SystemExit("PadCollate differs from pad_sequence")
        turns = [[seconds(map(collate, batches)) for collate in collates] for _ in range(rounds)]
        theirs, ours = (statistics.median(t) / len(batches) * 1e6 for t in zip(*turns, strict=True))
        speed.add_row(name, f"{theirs:.0f}", f"{ours:.0f}", f"{theirs / ours:.1f}×")

    waste = Table("Order", "Batches", "Padding", title=f"{len(lengths):,} lines", **style)
    orders = {
        "shuffled, batch_size=32": stoker.BatchSampler(stoker.RandomSampler(lengths), 32, False),
        "by length, batch_size=32": stoker.LengthBatchSampler(lengths, batch_size=32),
        **{
            f"by length, max_tokens={n}": stoker.LengthBatchSampler(lengths, n)
            for n in (2048, 4096)
        },
    }
    for name, sampler in orders.items():
        slots = sum(len(batch) * lengths[batch].max() for batch in sampler)
        waste.add_row(name, str(len(sampler)), f"{1 - lengths.sum() / slots:.1%}")
    return Group(speed, waste)
