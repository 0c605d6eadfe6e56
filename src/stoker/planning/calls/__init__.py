"""The plan for code that cannot be run a batch at a time: it runs as written, with quicker calls.

`survey` finds the transforms and functions that a dataset can reach. `rewriting` compiles a
function again so that it asks `dispatch` what to call, and `dispatch` answers with a rule from
`rules` or `npy`, or with another rewritten function. `single_use` finds the opened images that need
no copy. `plan` puts these around a fetcher. Every value that the user's code sees is a real one,
made at the moment when torch's loader would have made it.
"""
