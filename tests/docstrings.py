"""Checks on the docstring of a public name."""

import doctest
import inspect
import warnings

import numpy as np
import torch

import stoker


def assert_documented(obj):
    """The docstring names every argument, and has an example, which gives what it shows."""
    text = inspect.getdoc(obj)
    is_plain_error = inspect.isclass(obj) and not inspect.isfunction(obj.__init__)
    for name in () if is_plain_error else inspect.signature(obj).parameters:
        assert name == "self" or name.startswith("_") or f"{name}: " in text, f"{obj}: {name}"

    names = {**vars(stoker), "np": np, "torch": torch, obj.__name__: obj}
    test = doctest.DocTestParser().get_doctest(text, names, obj.__qualname__, None, None)
    with warnings.catch_warnings():
        failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert attempted > 0
    assert failed == 0
