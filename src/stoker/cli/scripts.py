"""Examining the loaders of a whole script, which runs in a child process.

The child examines the loaders at the point where it stops the script, so that open files and
temporary folders are still there. It then exits without unwinding, so that no `finally` block or
`atexit` handler of the script can save a checkpoint.
"""

import ast
import collections
import contextlib
import dataclasses
import gc
import importlib.util
import json
import multiprocessing.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import types
from pathlib import Path
from typing import NamedTuple, NoReturn

import psutil

from stoker import DataLoader, uninstall
from stoker.cli.doctor import Doctor
from stoker.cli.file_guard import FileGuard
from stoker.cli.findings import DoctorReport, ScriptReport
from stoker.cli.interception import BuiltLoader, Interceptor, location
from stoker.cli.targets import TargetError, one_line
from stoker.loader.extension import DEFAULTS, own_options

_MAX_LOADERS_A_LINE = 3
_INTERRUPTED = 130
_NOT_FOUND = 2


class Request(NamedTuple):
    """A script or a module with its arguments, and the doctor's own flags."""

    command: list[str]
    is_module: bool
    has_short_epochs: bool
    seconds: float
    counts: list[int] | None


def examine_script(request: Request) -> ScriptReport:
    """Runs the script in a child process, whose output goes to the standard error."""
    name = request.command[0]
    if not request.is_module and not os.path.isfile(name):
        raise TargetError(f"there is no file {name}")
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "report.json")
        program = f"from {__name__} import run_child; run_child()"
        command = [sys.executable, "-c", program, json.dumps(request), str(result)]
        status = subprocess.run(command, stdout=2).returncode
        if status == _INTERRUPTED:
            raise KeyboardInterrupt
        if status == _NOT_FOUND and request.is_module:
            raise TargetError(f"there is no module {name}")
        if not result.exists():
            raise RuntimeError(f"its process ended with status {status}")
        fields = json.loads(result.read_text())
    loaders = [DoctorReport(**each) for each in fields.pop("loaders")]
    return ScriptReport(loaders=loaders, **fields)


def run_child() -> NoReturn:
    """Is the child's program. Its arguments are the request, and the file for the report."""
    _Child(Request(*json.loads(sys.argv[1])), Path(sys.argv[2])).run()


class _Child:
    """The process that runs the script, examines its loaders and writes the report."""

    def __init__(self, request: Request, result: Path) -> None:
        self._request = request
        self._result = result
        self._pid = os.getpid()
        self._guard = FileGuard()
        self._interceptor = Interceptor(
            self._guard, self._finish, has_short_epochs=request.has_short_epochs
        )
        self._path = ""

    def run(self) -> NoReturn:
        self._guard.install()
        self._interceptor.install()
        try:
            self._execute()
        except KeyboardInterrupt:
            self._exit(_INTERRUPTED)
        except SystemExit as error:
            if error.code:
                self._finish(f"The script exited with {error.code!r}.", has_failed=True)
        except Exception as error:
            traceback.print_exc()
            self._finish(f"The script raised {one_line(error)}.", has_failed=True)
        self._finish("The script ran to its end.")

    def _execute(self) -> None:
        """Runs the script as `__main__`. `runpy` would drop that module, which workers may need."""
        name, *arguments = self._request.command
        module = types.ModuleType("__main__")
        if self._request.is_module:
            sys.path[0] = os.getcwd()
            spec = importlib.util.find_spec(name)
            if spec is not None and spec.submodule_search_locations is not None:
                spec = importlib.util.find_spec(f"{name}.__main__")
            if spec is None or spec.origin is None:
                self._exit(_NOT_FOUND)
            vars(module).update(__spec__=spec, __package__=spec.parent)
            name = spec.origin
        else:
            sys.path[0] = str(Path(name).resolve().parent)
        self._path = os.path.abspath(name)
        module.__file__ = self._path
        sys.argv = [name, *arguments]
        sys.modules["__main__"] = module
        exec(compile(Path(name).read_bytes(), self._path, "exec"), vars(module))

    def _finish(self, ending: str, has_failed: bool = False) -> NoReturn:
        if os.getpid() != self._pid:
            os._exit(int(has_failed))
        self._interceptor.is_active = False
        try:
            self._take_back_process()
            report = ScriptReport(ending, has_failed, protected_files=list(self._guard.protected))
            self._examine_loaders(report)
            self._result.write_text(json.dumps(dataclasses.asdict(report)))
        except KeyboardInterrupt:
            self._exit(_INTERRUPTED)
        except BaseException:  # The script must not get it, and go on.
            traceback.print_exc()
            self._exit(1)
        self._exit(0)

    def _take_back_process(self) -> None:
        """Undoes what the script has set up that would distort the runs, or save at a signal."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sys.stdout.flush()
        sys.stdout = sys.__stdout__
        sys.stderr = sys.__stderr__
        self._guard.uninstall()
        uninstall()  # Otherwise torch's loader would not be torch's.

    def _examine_loaders(self, report: ScriptReport) -> None:
        built = self._interceptor.built
        report.not_reached = _calls_not_reached(self._path, built)
        counts: collections.Counter[tuple[tuple[str, int], ...]] = collections.Counter()
        for loader, lines in _without_rebuilds(built):
            counts[tuple(lines)] += 1
            if counts[tuple(lines)] > _MAX_LOADERS_A_LINE:
                report.not_examined += 1
                continue
            where = location(*lines[-1]) if lines else type(loader).__name__
            try:
                doctor = Doctor(loader, self._request.seconds, self._request.counts)
                found = doctor.examine(f"{where}: ")
            except Exception as error:
                found = DoctorReport(error=one_line(error))
            found.location = where
            report.loaders.append(found)

    def _exit(self, status: int) -> NoReturn:
        """Ends the process at once, after the clean-up that unwinding would have done."""
        try:
            self._guard.uninstall()
            sys.stdout.flush()
            sys.stderr.flush()
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    # That process frees the shared memory of the others.
                    if "resource_tracker" not in " ".join(child.cmdline()):
                        child.kill()
            folders = [multiprocessing.util.get_temp_dir()]
            folders += [o.name for o in gc.get_objects() if type(o) is tempfile.TemporaryDirectory]
            for folder in folders:
                shutil.rmtree(folder, ignore_errors=True)
        finally:
            os._exit(status)


def _without_rebuilds(built: list[BuiltLoader]) -> list[BuiltLoader]:
    """Leaves out a loader that repeats an earlier one, as a framework's or each epoch's does."""
    seen: set[object] = set()
    distinct = []
    for each in built:
        loader = each.loader
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        # Two samplers over one dataset are how some scripts split it.
        indices = getattr(loader.sampler, "indices", None)
        collation = getattr(loader.collate_fn, "__code__", type(loader.collate_fn))
        key = (id(loader.dataset), size, collation, loader.num_workers, id(indices))
        options = repr(own_options(loader) if isinstance(loader, DataLoader) else DEFAULTS)
        if (key, options) not in seen:
            distinct.append(each)
        # A framework's copy may have lost Stoker's options.
        seen |= {(key, options), (key, repr(DEFAULTS))}
    return distinct


def _calls_not_reached(path: str, built: list[BuiltLoader]) -> list[str]:
    """Returns where the script's own file calls a `DataLoader` that has not been built."""
    try:
        tree = ast.parse(Path(path).read_bytes())
    except (OSError, SyntaxError):
        return []
    reached = {line for each in built for file, line in each.lines if file == path}
    lines = [
        node.lineno
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).endswith("DataLoader")
        and reached.isdisjoint(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    ]
    return [location(path, line) for line in sorted(lines)]
