"""Running an epoch: where its batches are made, and what happens when a worker dies.

`execution_plan` decides from a loader's options what runs and where, and `explain` puts that into
words. The iterator then takes its batches from a `batch_source`: `inline_source` with no workers,
`on_demand_source` for a compiled plan that is too cheap for a thread, or `prefetch_source`.

The last has a `worker_pool`, whose executor comes from `executor_factory`. Each worker process runs
a `worker_spec`, and `recovery` replaces one that dies. Every kind of worker gets its producer from
`producer_factory`. `data_checks` warns of doubtful data, from what `report_hooks` add to the
workers' reports. `resources` holds what outlasts an epoch.
"""
