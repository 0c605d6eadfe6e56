"""The path under which pickled loaders of release 0.1 name `AutoWorkerCount`."""

from stoker.loader.autotuner import AutoWorkerCount

Tuned = AutoWorkerCount
