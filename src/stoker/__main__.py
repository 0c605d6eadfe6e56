"""Runs the `stoker` command, as `python -m stoker`."""

from stoker.cli.main import main

raise SystemExit(main())
