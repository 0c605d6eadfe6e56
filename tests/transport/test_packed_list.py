import copy
import multiprocessing
import os
import pickle
import threading

import numpy as np
import pytest
import torch

import stoker
from stoker import PackedList
from tests.helpers import assert_same

ITEMS = ["é", 3, None, {"a": [1.5]}, np.arange(3), torch.ones(2), b""]


@pytest.mark.parametrize("items", [ITEMS, []])
def test_it_reads_like_a_list_and_survives_copying(items):
    packed = PackedList(iter(items))
    for each in (packed, pickle.loads(pickle.dumps(packed)), copy.deepcopy(packed)):
        assert_same(list(each), items)
        assert_same(each[::-2], items[::-2])


def test_a_row_does_not_bring_its_whole_tensor():
    assert len(pickle.dumps(PackedList(torch.zeros(500, 100)))) < 1_000_000


def test_attributes_survive_copying():
    (packed := PackedList([1])).name = "train"
    assert copy.deepcopy(packed).name == "train"


def test_it_is_read_only():
    packed = PackedList(ITEMS)
    packed[np.int64(-4)]["a"].clear()
    assert packed[3] == {"a": [1.5]}
    with pytest.raises(TypeError):
        packed[0] = 1
    with pytest.raises(IndexError, match="index 7 is out of range for 7 items"):
        packed[7]


def test_an_item_that_cannot_be_pickled_is_named():
    with pytest.raises(TypeError, match="Item 1 cannot be pickled"):
        PackedList([0, threading.Lock()])


def file_and_items(samples):
    return os.fstat(stoker.get_worker_info().dataset._descriptor).st_ino, samples


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_workers_map_the_same_memory(method):
    packed = PackedList(["a", "b"])
    options = dict(num_workers=1, collate_fn=file_and_items, multiprocessing_context=method)
    assert list(stoker.DataLoader(packed, 2, **options)) == [
        (os.fstat(packed._descriptor).st_ino, ["a", "b"])
    ]
