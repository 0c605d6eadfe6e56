"""The line of code that the doctor suggests."""

from typing import Any

from torch.utils import data

from stoker._types import AnyLoader
from stoker.cli.findings import Change
from stoker.loader.extension import DEFAULTS, is_one_pass, own_options

_PLAIN = {"pin_memory": False, "in_order": True}
_FOR_WORKERS = {"persistent_workers": False, "prefetch_factor": 2, "timeout": 0}


def line_for(loader: AnyLoader, workers: int, own: dict[str, Any], change: Change | None) -> str:
    """Returns code that builds this loader with `workers`, Stoker's `own` options and a change."""
    objects = {"generator": loader.generator, "worker_init_fn": workers and loader.worker_init_fn}
    if loader.collate_fn not in (data.default_collate, data.default_convert):
        objects["collate_fn"] = loader.collate_fn
    values: dict[str, Any] = {"num_workers": workers}
    for name, default in (_PLAIN | _FOR_WORKERS if workers else _PLAIN).items():
        if getattr(loader, name, default) not in (default, None):
            values[name] = getattr(loader, name)
    if workers and loader.multiprocessing_context is not None:
        values["multiprocessing_context"] = loader.multiprocessing_context.get_start_method()
    values |= {name: value for name, value in own.items() if value != DEFAULTS[name]}
    if own and (device := own_options(loader)["device"]) is not None:
        values["device"] = str(device)
    if change is not None and (workers or change["option"] not in _FOR_WORKERS):
        values[change["option"]] = change["value"]
    parts = ["dataset", *_order(loader), *(f"{name}={name}" for name in objects if objects[name])]
    parts += [f"{name}={value!r}" for name, value in values.items()]
    return f"loader = stoker.DataLoader({', '.join(parts)})"


def _order(loader: AnyLoader) -> list[str]:
    if loader.batch_size is None and loader.batch_sampler is not None:
        return ["batch_sampler=batch_sampler"]
    parts = [f"batch_size={loader.batch_size}"]
    sampler = loader.sampler
    is_stream = isinstance(loader.dataset, data.IterableDataset)
    if type(sampler) is data.RandomSampler and is_one_pass(sampler):
        parts.append("shuffle=True")
    elif type(sampler) is not data.SequentialSampler and not is_stream:
        parts.append("sampler=sampler")
    return [*parts, "drop_last=True"] if loader.drop_last else parts
