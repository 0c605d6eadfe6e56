"""`num_workers="auto"` in its second epoch, against every fixed number."""

import statistics

import stoker
from benchmarks.race import seconds
from benchmarks.workloads import Workload
from stoker.tuning.resources import cores


def measure(workload: Workload, rounds: int) -> str:
    """Each round tunes a new loader. The fixed ones have a seed too, as `"auto"` implies one."""
    dataset = workload.dataset()

    def build(workers: int | str) -> stoker.DataLoader:
        options = workload.arguments | workload.options
        loader = stoker.DataLoader(dataset, num_workers=workers, seed=0, **options)
        if workers == "auto" or "cache" in options:
            seconds(loader)
        return loader

    fixed = {n: build(n) for n in sorted({0, 1, 2, cores() // 2, cores()})}
    next(iter(fixed[0]))  # Kernels are built, and plans are checked.
    times: dict[int | str, list[float]] = {name: [] for name in (*fixed, "auto")}
    chosen = []
    for _ in range(rounds):
        for name, loader in (*fixed.items(), ("auto", build("auto"))):
            times[name].append(seconds(loader, workload.epochs))
        chosen.append(loader.num_workers)
    medians = {name: statistics.median(values) for name, values in times.items()}
    share = min(medians[n] for n in fixed) / medians["auto"]
    figures = ", ".join(f"{name}: {median * 1e3:,.1f}" for name, median in medians.items())
    return f"{workload.name}: ms with {figures}; chose {chosen}; {share:.0%} of the best"
