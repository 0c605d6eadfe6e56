"""Finding out what the cache would keep of a dataset's own code, for `explain()`.

A few samples are recorded, on copies of the dataset's data, and each is stopped before the first
call that is not known to be pure. So nothing is drawn, changed or stored.
"""

import contextlib
import operator
import warnings

from stoker.fetching.call_pool import reads_whole_batches
from stoker.fetching.config import FetchSpec
from stoker.objects.datasets import locate_innermost
from stoker.planning.caching.cache import Cache, Inventory
from stoker.planning.caching.hook import Hook
from stoker.planning.caching.memoizer import Memoizer
from stoker.planning.caching.recorder import Recorder, Stop
from stoker.planning.caching.recording import RECORDERS
from stoker.planning.caching.trace import Split
from stoker.planning.calls import dispatch
from stoker.randomness.generators import Generators, global_generators

_SAMPLES = 3


def dry_run(
    spec: FetchSpec, cache: Cache, dispatcher: dispatch.Dispatcher, splits: list[Split]
) -> dict[str, float]:
    """Returns the mean bytes for a sample, by the description of each thing that would be kept."""
    if reads_whole_batches(spec.dataset):
        return {}
    memoizer = Memoizer(cache, Inventory(spec), Generators, is_dry_run=True)
    memoizer.use_splits(splits)
    dispatcher.memoizer = memoizer
    indices = [cache.samples * number // _SAMPLES for number in range(_SAMPLES)]
    needs: dict[str, float] = {}
    with contextlib.ExitStack() as undo, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        undo.enter_context(global_generators().preserved())
        undo.callback(dispatch.ACTIVE.reset, dispatch.ACTIVE.set(dispatcher))
        undo.callback(RECORDERS.reset, RECORDERS.set(()))
        # The first call also imports and compiles, which would seem worth keeping.
        for number, index in enumerate([0, *indices]):
            memoizer.has_drawn = False
            with contextlib.suppress(Exception, Stop):
                dataset, index = locate_innermost(spec.dataset, index)
                roots = [operator.getitem, dataset]
                recorder = Recorder(roots, memoizer.reader, Generators(), tuple, is_dry_run=True)
                RECORDERS.set((recorder,))
                Hook.items(dataset)[index]
            for _, what, candidate in (
                RECORDERS.get()[0].inner if number and RECORDERS.get() else ()
            ):
                needs[what] = needs.get(what, 0) + candidate.size / _SAMPLES
    return needs
