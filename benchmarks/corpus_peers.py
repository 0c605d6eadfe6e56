"""LitData and Mosaic Streaming, each on its own converted copy of a tokenised corpus.

Converting is not timed. Both give `input_ids` alone, which is a third of a `PackedDataset`'s row.
"""

import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import data

from benchmarks.contenders import WORKERS

MakeLoader = Callable[[], Any]


def _litdata(rows: Any, folder: Path, batch_size: int) -> MakeLoader:
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import Cache, TokensLoader

    length = rows.length
    cache = Cache(str(folder), chunk_size=length * 1024, item_loader=TokensLoader(length))
    for number, row in enumerate(rows):
        cache[number] = row["input_ids"].to(torch.int32)
    cache.done()
    cache.merge()

    def make() -> Any:
        dataset = StreamingDataset(str(folder), item_loader=TokensLoader(length), shuffle=True)
        return StreamingDataLoader(dataset, batch_size=batch_size, num_workers=WORKERS)

    return make


def _mosaic(rows: Any, folder: Path, batch_size: int) -> MakeLoader:
    from streaming import MDSWriter, StreamingDataset

    with MDSWriter(out=str(folder), columns={"input_ids": "ndarray:int32"}) as writer:
        for row in rows:
            writer.write({"input_ids": row["input_ids"].numpy().astype(np.int32)})
    dataset = StreamingDataset(local=str(folder), shuffle=True, batch_size=batch_size)
    return lambda: data.DataLoader(dataset, batch_size, num_workers=WORKERS)


def installed_peers(rows: Any, folder: Path, batch_size: int) -> dict[str, MakeLoader]:
    """Converts a `PackedDataset` for each of the two that is installed."""
    loaders = {}
    for name, package, convert in (
        ("LitData", "litdata", _litdata),
        ("Mosaic", "streaming", _mosaic),
    ):
        if importlib.util.find_spec(package) is None:
            print(f"{name} is not installed, and is left out")
        else:
            (folder / package).mkdir()
            loaders[f"{name}, converted, input_ids only"] = convert(
                rows, folder / package, batch_size
            )
    return loaders
