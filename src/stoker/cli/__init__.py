"""The `stoker` command.

`main` parses the command line, and `running` implements `stoker run`. The rest is `stoker doctor`:

- `targets` finds the loader that `FILE.py:NAME` names.
- `scripts` runs a whole script in a child process, where `interception` collects its loaders and
  stops it, and `file_guard` keeps it from changing files.
- `doctor` examines one loader. It makes `trials` of it for the timings, the `checks`, the
  `breakdown` and the `changes`, and adds the `environment` and a `suggestion`.
- `timers` and `stopwatch` measure the breakdown's steps.
- `findings` holds the results, and `report` prints them.
"""
