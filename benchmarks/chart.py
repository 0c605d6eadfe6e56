"""Usage: python -m benchmarks.chart RECORD IMAGE, where RECORD is from `--record`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.contenders import WORKERS, stoker_loader

SHOWN = {
    "cifar": "CIFAR-10, augmented",
    "table": "TensorDataset",
    "arrays": "Own class, arrays",
    "cached": "Photos, with cache=",
    "images": "Large float tensors",
    "photos": "Photos, augmented",
    "records": "Dicts of small arrays",
    "tokens": "Token lists, own collate",
    "python": "Pure Python work",
}


def main(record: str, image: str) -> None:
    rows = {row["name"]: row for row in map(json.loads, Path(record).read_text().splitlines())}
    figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
    ratios = {title: rows[name][stoker_loader(WORKERS).name] for name, title in SHOWN.items()}
    for place, title in enumerate(sorted(ratios, key=ratios.get, reverse=True)):
        axes.barh(title, (ratio := ratios[title]) - 1, left=1, color="#d9622b")
        axes.text(1.03 * max(ratio, 1), place, f"{ratio:.1f}×", va="center")
    axes.set(xscale="log", xlim=(1, 100), xlabel="Stoker's speed over torch's, on two cores")
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50], [f"{tick}×" for tick in ticks])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(image, dpi=130)


if __name__ == "__main__":
    main(*sys.argv[1:])
