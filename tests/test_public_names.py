"""What `help()` shows of each public name, and the path under which it is pickled."""

import inspect
import pickle

import pytest
from torch.utils import data

import stoker
from tests.docstrings import assert_documented

OURS = [name for name in stoker.__all__ if getattr(stoker, name) is not getattr(data, name, None)]
CLASSES = [name for name in OURS if inspect.isclass(getattr(stoker, name))]
METHODS = [name for name in vars(stoker.DataLoader) if not name.startswith("_")]


@pytest.mark.parametrize("name", OURS)
def test_a_name_is_documented(name):
    if name in ("PackedDataset", "ShardedDataset"):
        pytest.importorskip("pyarrow")
        pytest.importorskip("fsspec")
    assert_documented(getattr(stoker, name))


@pytest.mark.parametrize("name", METHODS)
def test_a_method_of_the_loader_is_documented(name):
    assert_documented(getattr(stoker.DataLoader, name))


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_is_pickled_under_its_public_path(name):
    assert pickle.dumps(getattr(stoker, name), 0).startswith(f"cstoker\n{name}\n".encode())
