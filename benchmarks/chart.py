"""Usage: python -m benchmarks.chart RECORD IMAGE, where RECORD is from `published --record`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

# A smaller gain from the cache is within the noise.
_CACHE_SHOWN_FROM = 1.25


def main(record: str, image: str) -> None:
    rows = sorted(json.loads(Path(record).read_text()).items(), key=lambda row: -row[1][0])
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for place, (title, (plain, _, cached)) in enumerate(rows):
        text = f"{plain:.1f}×"
        end = max(plain, 1)
        if cached > _CACHE_SHOWN_FROM * plain:
            with_cache = axes.barh(title, cached - 1, left=1, color="#f2b999")
            text += f", {cached:.1f}×"
            end = cached
        alone = axes.barh(title, plain - 1, left=1, color="#d9622b")
        axes.text(1.03 * end, place, text, va="center")
    axes.legend([alone, with_cache], ["one import changed", "and cache="], frameon=False, loc=4)
    axes.set(xscale="log", xlim=(0.9, 150), xlabel="Stoker's speed over torch's, on one core")
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50, 100], [f"{tick}×" for tick in ticks])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(image, dpi=130)


if __name__ == "__main__":
    main(*sys.argv[1:])
