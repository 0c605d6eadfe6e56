"""Random datasets that mix repeatable work with views, aliases, draws and changes."""

import random

import numpy as np
import torch

from tests.helpers import assert_parity
from tests.planning.programs.notebook import define

MEMBERS = """
def row(self, i, scale=2):
    return self.table[i] * scale + self.options["shift"]

def pair(self, i):
    name, items = self.records[i]
    return np.sort(self.table[i])[::-1], items

def bump(self, x):
    x += 1
    return x

@property
def first(self):
    return self.table[0]
"""
STATEMENTS = [
    *("x = self.row(i)", "y = self.row(i // 2, scale=3)", "x, z = self.pair(i)"),
    *("x = self.table[i]", "y = self.first", "y = x[::-1]", "y = x", "x, y = y, x"),
    *("x = np.sort(x + y)", "y = np.cumsum(y)", "x = self.bump(x)", "x = x.copy()"),
    *("x[0] = len(z)", "y *= 0.5", "x = x * random.random()", "y[1] = np.random.rand()"),
    *("z = self.records[i][1]", "z = self.records[i][1][:2]", "z = [*z, i]", "z.append(i)"),
    *("_, z = self.records[i]", "z += [1]", "z = z[-3:]", "z = sorted(z)", "w = {'z': z, 'x': x}"),
    *("x = torch.from_numpy(x.copy()).mul(2).numpy()", "y = self.tensor[i].numpy()"),
    *("self.options['shift'] += 1", "x = x + self.options.get('more', 0)", "self.last = z"),
    "if i % 2:\n    x = np.sort(y)\nelse:\n    z = list(z)",
    "if random.random() < 0.5:\n    y = self.row(i)",
    "for k in range(2):\n    x = x + k * self.options['shift']",
    "try:\n    x = x + 1 // (i % 3)\nexcept ZeroDivisionError:\n    z.append(0)",
]
CHANGES = [
    lambda dataset: None,
    lambda dataset: dataset.table.__iadd__(1),
    lambda dataset: dataset.tensor.mul_(2),
    lambda dataset: dataset.options.update(shift=9, more=2),
    lambda dataset: dataset.records[2][1].insert(0, 7),
    lambda dataset: dataset.records.reverse(),
]
RESULT = (
    "seen = x.tolist(), y.tolist(), z, x.strides, x is y, np.shares_memory(x, y)\n"
    "return repr([seen, w['z'] is z, z is self.records[i][1], w['x'].tolist()])"
)


def generate(seed):
    choose = random.Random(seed)
    start = "x = np.ones(3)\ny = np.arange(3.0)\nz = [i]\nw = {'z': [], 'x': y}"
    body = "\n".join([start, *choose.choices(STATEMENTS, k=choose.randint(2, 7)), RESULT])
    table = np.random.default_rng(seed).random((6, 3))
    records = [(str(number), [number, 1, 2]) for number in range(6)]
    attributes = dict(table=table, tensor=torch.tensor(table), records=records)
    return define(body, MEMBERS, options={"shift": 1}, **attributes)


def check(seed):
    def between(loader, epoch, step):
        if (epoch, step) == (2, 1):
            CHANGES[seed % len(CHANGES)](loader.dataset)

    def arguments():
        return dict(dataset=generate(seed), batch_size=3, sampler=range(6))

    assert_parity(arguments, [None] * 4, between, compiled=True, cache="1MB")
