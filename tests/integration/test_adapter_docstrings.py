"""What `help()` shows of each adapter."""

import pytest

from stoker.integrations.accelerate import prepare
from stoker.integrations.lightning import ExactResume
from stoker.integrations.ray import RayExecutor
from stoker.integrations.transformers import Trainer
from tests.docstrings import assert_documented


@pytest.mark.parametrize("obj", [ExactResume, prepare, RayExecutor, Trainer])
def test_an_adapter_is_documented(obj):
    assert_documented(obj)
