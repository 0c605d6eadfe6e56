"""How well `ShardSampler` shuffles, beside a buffer.

Usage: python -m benchmarks corpus-shuffle, or python -m benchmarks.corpus_shuffle IMAGE for a plot.
"""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from rich import box
from rich.table import Table

import stoker
from benchmarks.corpus_data import scratch

BUFFER = 10_000


def _orders(files: int = 100, rows: int = 10_000) -> dict[str, np.ndarray]:
    """The orders of a million rows, in 100 files of 10 row groups."""
    rng = np.random.default_rng(0)
    buffer: list[int] = []
    buffered = []
    stream = (rng.permutation(files)[:, None] * rows + np.arange(rows)).ravel()
    for row, place in zip(stream.tolist(), rng.integers(BUFFER, size=len(stream)), strict=True):
        if len(buffer) < BUFFER:
            buffer.append(row)
        else:
            buffered.append(buffer[place])
            buffer[place] = row
    orders = {
        f"Shuffled files, {BUFFER:,}-row buffer": np.append(buffered, rng.permutation(buffer))
    }
    with scratch() as root:
        pq.write_table(pa.table({"id": np.arange(rows)}), root / "0.parquet", row_group_size=1000)
        dataset = stoker.ShardedDataset([root / "0.parquet"] * files)
        for window in (10, 32):
            sampler = stoker.ShardSampler(dataset, window=window)
            orders[f"ShardSampler, window={window}"] = np.fromiter(sampler, np.int64)
    return orders | {"A full shuffle": rng.permutation(files * rows)}


def _files_in_a_batch(order: np.ndarray) -> tuple[float, float]:
    """How many files a batch of 256 has rows of, and the share of the commonest."""
    batches = order[: len(order) // 256 * 256].reshape(-1, 256) // 10_000
    counts = list(map(np.bincount, batches))
    return np.mean(list(map(np.count_nonzero, counts))), np.mean(list(map(max, counts))) / 256


def measure() -> Table:
    title = "A batch of 256, from 100 files of 10 row groups of 1,000 rows"
    headings = "Order", "Files in it", "Share of the commonest"
    table = Table(*headings, title=title, box=box.MARKDOWN, title_justify="left")
    for name, order in _orders().items():
        files, share = _files_in_a_batch(order)
        table.add_row(name, f"{files:.1f}", f"{share:.0%}")
    return table


def plot(image: str) -> None:
    import matplotlib.pyplot as plt

    orders = _orders()
    figure, panels = plt.subplots(1, 4, figsize=(11, 3.2), layout="constrained", sharey=True)
    for axes, (name, order) in zip(panels, orders.items(), strict=True):
        colour = "#d9622b" if name.startswith("ShardSampler") else "#555555"
        positions = np.random.default_rng(0).integers(100_000, size=5000)
        axes.scatter(positions / 1000, order[positions] / 10_000, s=1, c=colour, linewidths=0)
        axes.set_title(
            f"{name}\n{_files_in_a_batch(order)[0]:.0f} files in a batch of 256", size=10
        )
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("The sample's file")
    figure.supxlabel("Position in the first tenth of an epoch, in thousands of samples", size=10)
    figure.savefig(image, dpi=110)


if __name__ == "__main__":
    plot(*sys.argv[1:])
