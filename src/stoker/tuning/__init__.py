"""Choosing the number of workers for `num_workers="auto"`.

`trial_timer` measures the running loop, `tuner` chooses the next number from those trials, and
`resources` says how many workers the machine has room for.
"""
