"""What Stoker tells its users.

`errors` has the exceptions, `data_warnings` the warning and its codes, `stats` the result of
`stats()`, and `explanation` that of `explain()`.
"""
