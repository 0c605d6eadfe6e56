"""The path under which older pickled loaders name `AutoWorkerCount`."""

from stoker.loader.autotuner import AutoWorkerCount

Tuned = AutoWorkerCount
