"""Padding collates as people write them, and the samples that each is for."""

import functools
import random
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import default_collate

PAD = 1


def token_lists(count=40, longest=12):
    numbers = np.random.default_rng(0)
    return [numbers.integers(2, 900, n).tolist() for n in numbers.integers(1, longest, count)]


def pairs(make=list, **options):
    return [(make(ids), len(ids) % 3) for ids in token_lists(**options)]


def records(make=list, **options):
    return [{"ids": ids, "label": label} for ids, label in pairs(make, **options)]


def padded_lists(batch):
    ids, labels = zip(*batch, strict=True)
    width = max(map(len, ids))
    mask = [[1] * len(each) + [0] * (width - len(each)) for each in ids]
    left = [[PAD] * (width - len(each)) + each for each in ids]
    return torch.LongTensor(left), torch.tensor(mask, dtype=torch.bool), torch.FloatTensor(labels)


def appended(batch, limit=6):
    width = min(limit, max([len(each["ids"]) for each in batch]))
    inputs = []
    targets = []
    for record in batch:
        ids = [7] + record["ids"][: width - 1]  # noqa: RUF005
        missing = width - len(ids)
        inputs.append(ids + [PAD] * missing)
        targets.append(ids[1:] + [-100] * (missing + 1))
    return {"inputs": torch.tensor(inputs), "targets": torch.from_numpy(np.array(targets))}


def cut_or_padded(batch):
    rows = []
    for ids, _ in batch:
        if len(ids) > 5:  # noqa: SIM108
            ids = ids[-5:]
        else:
            ids = ids + [0] * (5 - len(ids))
        rows.append(ids)
    return torch.tensor(rows, dtype=torch.int32), [label for _, label in batch]


def converted_and_padded(batch):
    ids = [torch.tensor(each["ids"], dtype=torch.long) for each in batch]
    padded = nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=PAD)
    labels = padded.clone()
    labels[labels == PAD] = -100
    lengths = torch.tensor([each.size(0) for each in ids])
    mask = torch.arange(padded.shape[1])[None, :] < lengths[:, None]
    return {"ids": padded, "labels": labels, "mask": mask & (padded != 0), "n": lengths.sum()}


def padded_tensors(batch):
    ids, labels = zip(*batch, strict=True)
    return pad_sequence(ids), torch.tensor(labels), torch.tensor([len(each) for each in ids])


def longest_first(batch):
    batch.sort(key=lambda pair: len(pair[0]), reverse=True)
    ids, labels = map(list, zip(*batch, strict=True))
    return pad_sequence(ids, True, -1).float(), labels, [each.shape[0] for each in ids]


def filled_rows(batch):
    lengths = [len(ids) for ids, _ in batch]
    out = torch.full((len(batch), max(lengths)), PAD, dtype=torch.long)
    mask = torch.zeros_like(out, dtype=torch.bool)
    labels = torch.zeros(len(batch))
    for row, (ids, label) in enumerate(batch):
        out[row, : lengths[row]] = torch.as_tensor(ids)
        mask[row][-len(ids) :] = True
        labels[row] = label
    return out, mask, labels


def filled_columns(batch):
    lengths = torch.tensor([len(each["ids"]) for each in batch])
    out = np.zeros((int(lengths.max()), len(batch)), dtype=np.float32)
    for place in range(len(batch)):
        out[: lengths[place], place] = batch[place]["ids"]
    return torch.from_numpy(out), lengths


def each_padded(batch):
    width = max(len(ids) for ids, _ in batch)
    first = [functional.pad(ids, (0, width - len(ids)), value=PAD) for ids, _ in batch]
    zeros = [torch.zeros(width - ids.size(0), dtype=torch.long) for ids, _ in batch]
    second = [torch.cat([ends, ids]) for ends, (ids, _) in zip(zeros, batch, strict=True)]
    masks = [torch.ones_like(ids) for ids, _ in batch]
    return torch.stack(first), torch.stack(second, dim=1), pad_sequence(masks, batch_first=True)


def by_key(batch):
    columns = {key: [record[key] for record in batch] for key in batch[0]}
    columns["ids"] = pad_sequence([torch.LongTensor(ids) for ids in columns["ids"]], True)
    columns["label"] = default_collate(columns["label"])
    return columns


def joined(batch):
    offsets = torch.tensor([len(ids) for ids, _ in batch]).cumsum(dim=0)
    return torch.cat([torch.tensor(ids) for ids, _ in batch]).unsqueeze(0), offsets


class Padder:
    def __init__(self):
        self.value = 0
        self.multiple = 4

    def pad(self, ids, width):
        return ids + [self.value] * (width - len(ids))

    def __call__(self, batch):
        batch = [record for record in batch if record is not None]
        width = -(-max(len(record["ids"]) for record in batch) // self.multiple) * self.multiple
        return torch.tensor([self.pad(record["ids"], width) for record in batch])


#: Each with the function that makes its samples.
COMPILED = {
    "padded lists": (padded_lists, pairs),
    "appended": (appended, records),
    "partial": (functools.partial(appended, limit=9), records),
    "cut or padded": (cut_or_padded, pairs),
    "converted": (converted_and_padded, records),
    "tensors": (padded_tensors, functools.partial(pairs, torch.tensor)),
    "frames": (
        padded_tensors,
        functools.partial(pairs, lambda ids: torch.tensor(ids)[:, None] / torch.arange(1, 4)),
    ),
    "sorted": (longest_first, functools.partial(pairs, torch.tensor)),
    "filled rows": (filled_rows, pairs),
    "filled rows of tensors": (filled_rows, functools.partial(pairs, torch.tensor)),
    "filled columns": (filled_columns, records),
    "filled columns of arrays": (filled_columns, functools.partial(records, np.array)),
    "each padded": (each_padded, functools.partial(pairs, torch.tensor)),
    "by key": (by_key, records),
    "joined": (joined, pairs),
    "object": (Padder(), records),
}


class Batch(NamedTuple):
    ids: torch.Tensor
    labels: tuple


def with_draws(rate):
    def collate(batch):
        ids, labels = zip(*batch, strict=True)
        padded = pad_sequence([torch.tensor(each) for each in ids], batch_first=True)
        same = padded
        padded[torch.rand(padded.shape) < rate] = random.randrange(5)
        return Batch(same, labels)

    return collate


def packed(batch):
    lengths = [len(ids) for ids, _ in batch]
    padded = pad_sequence([torch.tensor(ids) for ids, _ in batch])
    return pack_padded_sequence(padded, lengths, enforce_sorted=False).data, len(batch)


PARTLY_COMPILED = {"draws": (with_draws(0.3), pairs), "packed": (packed, pairs)}
