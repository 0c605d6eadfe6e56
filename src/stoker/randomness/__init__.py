"""Finding random generators, saving and restoring their states, and seeding them.

`generators` gives torch's, NumPy's and Python's generators one interface, with the quick access of
`torch_adapter` and `mt19937`. `search` finds those that a dataset holds, and `discovered` names
them. Under `seed=`, `seeds` derives each sample's seed, and `seeding` applies it to the generators
that `parts` says the sample can reach.
"""
