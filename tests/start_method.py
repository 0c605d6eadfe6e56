"""The start method that the tests run under: Python's default, or `STOKER_TEST_START_METHOD`."""

import copy
import multiprocessing
import os
import pickle
import types
from multiprocessing.reduction import ForkingPickler

import cloudpickle
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from stoker.transport.local_classes import has_importable_name

DEFAULT = os.environ.get("STOKER_TEST_START_METHOD") or multiprocessing.get_all_start_methods()[0]


def install():
    multiprocessing.set_start_method(DEFAULT, force=True)
    if "forkserver" in multiprocessing.get_all_start_methods():
        multiprocessing.set_forkserver_preload(_PRELOADED)
        if DEFAULT == "spawn":
            _serve_torchs_workers()


def _serve_torchs_workers():
    """Start torch's own workers from the fork server: they see the same, and start far sooner."""
    start = _MultiProcessingDataLoaderIter.__init__

    def start_from_server(iterator, loader):
        if loader.multiprocessing_context is None:
            loader = copy.copy(loader)
            loader.multiprocessing_context = "forkserver"
        start(iterator, loader)

    _MultiProcessingDataLoaderIter.__init__ = start_from_server


def _by_value(pickler, value):
    """Let torch's own workers, which the tests compare with, have lambdas and local classes."""
    is_definition = isinstance(value, type | types.FunctionType) and value.__module__ != "builtins"
    if is_definition and not has_importable_name(value):
        return _load, (cloudpickle.dumps(value),)
    return NotImplemented


def _load(pickled):
    return pickle.loads(pickled)


_PRELOADED = ["stoker", "pytest", "hypothesis", "tests.helpers"]
if DEFAULT != "fork":
    ForkingPickler.reducer_override = _by_value
    _PRELOADED += ["pandas", "torchvision", "stoker.planning.vision.image_maker"]
