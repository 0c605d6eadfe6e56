import numpy as np
import torch

from stoker.objects.serialization import checksum, from_plain, to_plain
from tests.helpers import assert_same
from tests.resuming import stored


def test_usual_states_survive_a_weights_only_load_as_copies():
    state = {
        "numbers": [1, 2.5, None, True, 2**100, "é"],
        "arrays": (np.arange(6.0).reshape(2, 3).T, np.zeros(0), np.float32(2), list(np.arange(3))),
        "tensors": [torch.ones(2, dtype=torch.bfloat16), torch.tensor(3), torch.eye(3)[:, 1]],
        7: {"bytes": [b"", b"\xff"], "generator": np.random.RandomState(0).get_state()},
    }
    plain = to_plain(state)
    assert checksum(stored(plain)) == checksum(plain)
    assert_same(from_plain(stored(plain)), state)
    state["arrays"][0][:] = 0
    assert from_plain(plain)["arrays"][0].any()
