"""Datasets whose `__getitem__` is defined as a notebook defines it: in a cell, with no file."""

import ast
import itertools
import linecache
import textwrap

import pytest
import torch
from torch.utils import data

import stoker
from stoker.fetching.fetchers import MapFetcher
from tests.helpers import assert_same

_cells = itertools.count()
SIZE = 24
#: For a class that runs in worker processes, which find a cell's source only if they are forked.
WORKERS = [0, pytest.param(2, marks=pytest.mark.fork)]


def define(body, members="", **attributes):
    source = (
        "import os, random, torch, numpy as np\nfrom pathlib import Path\n"
        f"class Own:\n    def __len__(self): return {SIZE}\n"
        f"    def __getitem__(self, i):\n{textwrap.indent(textwrap.dedent(body), ' ' * 8)}\n"
        f"{textwrap.indent(textwrap.dedent(members), ' ' * 4)}\n"
    )
    name, namespace = (
        f"<cell {next(_cells)}>",
        {"__name__": "notebook", **attributes.pop("names", {})},
    )
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    for statement in ast.parse(source).body:
        exec(compile(ast.Module([statement], []), name, "exec"), namespace)
    dataset = namespace["Own"]()
    vars(dataset).update(attributes)
    return dataset


def assert_compiled(dataset, workers=0, **options):
    """Equal to torch, with no batch left to the dataset's own code."""
    stoker_loader = stoker.DataLoader(dataset, 12, num_workers=workers, **options)
    assert stoker_loader.explain().level == "full", stoker_loader.explain()
    torch.manual_seed(0)
    expected = list(data.DataLoader(dataset, 12, num_workers=workers, **options))
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MapFetcher, "fetch", lambda self, indices: pytest.fail("not compiled"))
        assert_same(list(stoker_loader), expected)
    assert stoker_loader.stats().compiled_batches == len(expected)
