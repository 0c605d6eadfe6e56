"""The errors for releases of a framework that the adapters cannot be exact on."""

import importlib.util
import types

import pytest

from stoker.integrations import versions


def package(version):
    return types.SimpleNamespace(__name__="frame", __version__=version)


@pytest.mark.parametrize("version", ["2.5.0", "2.5.0rc1", "2.5.1.post0", "2.10.0.dev0", "3.0"])
def test_the_oldest_release_and_later_ones_pass(version):
    versions.require_release(package(version), "2.5")


@pytest.mark.parametrize(
    ("name", "adapter", "old", "oldest"),
    [
        ("accelerate", "accelerate.wrappers", "1.1.1", "1.2"),
        ("transformers", "transformers.trainer", "4.56.2", "4.57"),
        ("lightning", "lightning.callback", "2.4.0", "2.5"),
    ],
)
def test_an_older_release_is_refused_at_the_import(name, adapter, old, oldest, monkeypatch):
    spec = importlib.import_module(f"stoker.integrations.{adapter}").__spec__
    for each in ("lightning", "pytorch_lightning") if name == "lightning" else (name,):
        monkeypatch.setattr(importlib.import_module(each), "__version__", old)
    with pytest.raises(ImportError, match=f"{name} {old} is installed, .* needs {oldest} or later"):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def test_a_missing_name_is_named_with_the_release():
    versions.require_names(package("9.0"), 1, "real.imag")
    with pytest.raises(RuntimeError, match=r"frame 9\.0: its int has no `real\._gone`"):
        versions.require_names(package("9.0"), 1, "real", "real._gone")
