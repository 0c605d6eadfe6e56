"""The plan for code that cannot be run a batch at a time: it runs as written, with quicker calls.

`survey` finds the transforms and functions that a dataset can reach. `rewriting` compiles a
function again so that it asks `dispatch` what to call, and `dispatch` answers with a rule, with the
cache, or with another rewritten function. `plan` puts these around a fetcher. The other modules
hold the rules. Every value that the user's code sees is a real one, made at the moment when torch's
loader would have made it.
"""
