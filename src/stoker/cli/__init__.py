"""The `stoker` command.

`main` parses the command line. `running` implements `stoker run`. For `stoker doctor`, `targets`
finds the loader and `doctor` runs it, with the help of `breakdown`, `environment` and `suggestion`.
`report` prints the result.
"""
