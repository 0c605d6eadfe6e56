"""`Recorder`, which builds one call's trace, and keeps the snapshot that would save the most."""

import contextlib
import copy
import pickle
import types
from collections.abc import Callable
from time import perf_counter, thread_time
from typing import Any, NamedTuple

from stoker.planning.attributes import module_of
from stoker.planning.caching.boundaries import Boundary
from stoker.planning.caching.snapshots import Snapshot, Unstorable, overlap
from stoker.planning.caching.summaries import DATA, Limits, Unreadable, digest, is_atom
from stoker.planning.caching.trace import CONTENT, SAME, Reader, Replay, Step, Trace
from stoker.planning.caching.versions import FileVersion, file_version
from stoker.randomness.generators import Generators

#: The number that stands for the end of a call, among those of its boundaries.
RETURN = 1 << 30
#: How much of an object is read, without and with `@cached`.
LIMITS = {False: Limits(4096, 64 << 20), True: Limits(float("inf"), float("inf"), any_object=True)}

_MAX_STEPS = 512
# What a hit costs, what each step adds to it, and what recording a step or a call costs.
_HIT_SECONDS = 100e-6
_STEP_SECONDS = 3e-6
_EVENT_SECONDS = 10e-6
# Hooks alone can take this long while they are cold: in all, and in a function's first call.
_UNSURE_SECONDS = 2e-3
_FIRST_CALL_SECONDS = 500e-6
# What storing a byte and loading it a few times costs.
_COPY_SECONDS = 0.5e-9
# What one more byte has to save once much of the work is stored. It keeps bytes before floats.
_GROWTH_SECONDS = 4e-9


class Saved(NamedTuple):
    """An entry's header."""

    trace: Trace
    boundary: int
    #: How long the work took, less what a hit costs.
    seconds: float
    description: Any


class Saving(NamedTuple):
    """The seconds that a snapshot saves, and the bytes of an array that is as slow to load."""

    seconds: float = 0.0
    weight: int = 0

    def is_better(self, other: "Saving") -> bool:
        """Returns whether to store this one, and not another that covers a part of its work."""
        price = _GROWTH_SECONDS if 3 * other.seconds > self.seconds else _COPY_SECONDS
        is_worthwhile = self.seconds > _COPY_SECONDS * self.weight
        return is_worthwhile and self.seconds - other.seconds > price * (self.weight - other.weight)


class Candidate(NamedTuple):
    """A snapshot that is ready to be stored."""

    boundary: int
    saving: Saving
    header: bytes
    body: list[bytes]
    #: How many inner calls had ended when it was taken.
    inner_calls: int

    @property
    def size(self) -> int:
        return len(self.header) + sum(map(len, self.body))


class Result(NamedTuple):
    """A candidate, and where to store it."""

    key: bytes
    what: str
    candidate: Candidate


class Stop(BaseException):
    """Ends a dry run where the code would do something that is not known to be harmless."""


class Recorder:
    """Follows one call. It is open for as long as the work so far is known to be repeatable."""

    def __init__(
        self,
        roots: list[Any],
        reader: Reader,
        generators: Generators,
        circumstances: Callable[[], Any],
        *,
        is_declared: bool = False,
        wanted: set[int] | None = None,
        is_first: bool = False,
        is_dry_run: bool = False,
    ) -> None:
        """Begins a recording.

        Args:
            roots: The function and its arguments.
            reader: Takes the steps.
            generators: Those that the call must not draw from.
            circumstances: Returns the settings that the results may depend on.
            is_declared: Whether the user has declared the function repeatable.
            wanted: The boundaries to take snapshots at. None tries all.
            is_first: Whether it is the function's first call, which is slower than the others.
            is_dry_run: Whether to raise `Stop` at anything unknown, and to protect the dataset.
        """
        self.reader = reader
        self.is_declared = is_declared
        self.wanted = wanted
        self._is_first = is_first
        self.is_dry_run = is_dry_run
        self.is_open = True
        #: 1 in the function's own frame, and more in the ones that it calls.
        self.depth = 0
        self.boundaries: list[Boundary] = []
        #: The code of the functions that it has entered, and of those defined in them.
        self.codes: set[Any] = set()
        self.best: Candidate | None = None
        #: What inner calls would store. It waits, as a snapshot of this call may make it needless.
        self.inner: list[Result] = []
        #: Whether it has read an object of which only the type is known.
        self.is_partial = False
        self._limits = LIMITS[is_declared]
        self._circumstances = circumstances
        self._roots = roots
        self._values = roots.copy()
        self._steps: list[Step] = []
        self._summaries = [reader.summariser.shallow(roots[0])]
        self._members: dict[int, list[Any]] = {}
        #: By `id`, each object whose content was read, with its number and that content.
        self._used: dict[int, tuple[Any, int, bytes]] = {}
        self._files: dict[str | bytes, FileVersion] = {}
        #: By `id`, the number of each object from outside the call. `_kept` keeps them alive.
        self.numbers: dict[int, int] = {}
        self._kept: list[tuple[Any, int]] = []
        self._taken: dict[Any, int] = {}
        #: By the `id` of a module's globals, a function of that module.
        self.modules: dict[int, Any] = {}
        self._generators = generators
        self._states = generators.read()
        self.events = 0
        #: A snapshot has to save more than this.
        self.least_seconds = _UNSURE_SECONDS
        #: Is given a boundary and its live variables, and returns the rest of the call.
        self.continuation: Callable[[int, dict[str, Any]], Callable[[], Any]] | None = None
        #: The time that went on recording, and the part of it that a hit would spend too.
        self.overhead = 0.0
        self._checking = 0.0
        for number, root in enumerate(roots):
            self._register(root, number)
        self._start = perf_counter()
        self._cpu_start = thread_time()
        self._waits = _count_waits()

    def note(self, owner: Any, kind: int, operand: Any, value: Any) -> None:
        """Records that `value` was read from `owner`, if that is from outside the call."""
        if (parent := self.numbers.get(id(owner))) is None:
            return
        self.events += 1
        summary = self.reader.summariser.shallow(value)
        key = parent, kind, operand if type(operand) is str else repr(operand)
        number = self._taken.get(key)
        if number is None or self._summaries[number - len(self._roots) + 1] != summary:
            number = self._add((parent, kind, operand), value, summary)
            self._taken[key] = number
        self._register(value, number)

    def use(self, value: Any) -> Any:
        """Records the whole content of a value from outside the call, and returns what to use."""
        if (number := self.numbers.get(id(value))) is None:
            return value
        if id(value) not in self._used:
            start = thread_time()
            try:
                summary = self.reader.summariser.deep(value, self._limits)
            except Unreadable:
                self.close()
                return value
            self._used[id(value)] = value, number, summary.content
            self.is_partial |= summary.is_partial
            self.overhead += (seconds := thread_time() - start)
            if number not in self._members:
                self._members[number] = summary.members
                self._add((number, CONTENT, None), None, summary.content)
                self._checking += seconds
        return copy.deepcopy(value) if self.is_dry_run and _is_data(value) else value

    def depend_on(self, path: str | bytes, version: FileVersion) -> None:
        """Records that the results depend on a file."""
        self._files.setdefault(path, version)
        if version and version[1] in self.reader.changing_inodes:
            self.close()

    def note_library_call(self) -> None:
        """Records a call that can be real work. Without one, the time is mostly the hooks' own."""
        self.events += 2
        self.least_seconds = _FIRST_CALL_SECONDS if self._is_first else 0.0

    def close(self) -> None:
        """Ends the recording. The best snapshot so far stays."""
        if self.is_dry_run:
            raise Stop  # It stays open, to stop a `finally` block too.
        self.is_open = False

    def drawn_from(self) -> set[str]:
        """Returns the names of the generators that have moved since the call began."""
        states = self._generators.read()
        return {name for name in states if states[name] != self._states.get(name)}

    def offer(self, boundary: int, values: Any) -> None:
        """Takes a snapshot of the live variables or of the result, if it is the best so far.

        Raises `Unstorable` only for a declared function.
        """
        start = thread_time()
        elapsed = start - self._cpu_start
        if self.is_declared or (self._files and _count_waits() > self._waits):
            elapsed = perf_counter() - self._start
        worked = elapsed - self.overhead - self.events * _EVENT_SECONDS
        if worked < self.events * _EVENT_SECONDS and not self.is_declared:
            worked = 0.0  # It is within the error of that estimate.
        seconds = worked - _HIT_SECONDS - len(self._steps) * _STEP_SECONDS - self._checking
        try:
            if self.is_declared or seconds > self.least_seconds:
                self._consider(boundary, values, max(seconds, 0.0))
        except (Unstorable, Unreadable):
            if self.is_declared:
                raise
        finally:
            self.overhead += thread_time() - start

    def _consider(self, boundary: int, values: Any, seconds: float) -> None:
        so_far = Saving() if self.best is None else self.best.saving
        if not self.is_declared:
            # This spares reading everything again for a snapshot that would not be kept.
            members = {id(each): 0 for found in self._members.values() for each in found}
            rough = Snapshot(values, members | self.numbers, [], any_object=False)
            if not Saving(seconds, rough.weight).is_better(so_far):
                return
        if (verified := self._verified()) is None:
            self.close()
            return
        trace, replay = verified
        snapshot = Snapshot(values, *self._borrowed(replay), any_object=self.is_declared)
        saving = Saving(seconds, snapshot.weight)
        if self.is_declared or saving.is_better(so_far):
            description, body = snapshot.frozen()
            with contextlib.suppress(Exception):  # One of the keys may be a local class's.
                header = pickle.dumps((tuple(trace), boundary, seconds, description))
                self.best = Candidate(boundary, saving, header, body, len(self.inner))

    def _borrowed(self, replay: Replay) -> tuple[dict[int, Any], list[Any]]:
        """Returns where a hit finds each outside object again, and those with the dataset's memory.

        Some steps make a new object each time, as slicing does. Such an object is found again only
        if the call has not changed it, and is otherwise the call's own.
        """
        found: list[tuple[Any, Any, Any]]
        found = [(each, number, replay.values[number]) for each, number in self._kept]
        for number, members in self._members.items():
            pairs = enumerate(zip(members, replay.members.get(number, ()), strict=False))
            found += [(ours, (number, place), again) for place, (ours, again) in pairs]
        if self.is_declared:  # Its caller is promised a copy of any data.
            kept = [each for each in found if each[0] is each[2] and type(each[1]) is int]
            return {id(ours): place for ours, place, _ in kept if not _is_data(ours)}, []
        deep = self.reader.summariser.deep
        is_unchanged = all(
            value is replay.values[number] or deep(value, self._limits).content == content
            for value, number, content in self._used.values()
        )
        references: dict[int, Any] = {}
        taken = set()
        for ours, place, again in found:
            if ours is again or (is_unchanged and place not in taken):
                references.setdefault(id(ours), place)
                taken.add(place)
        held = [ours for ours, _, again in found if id(ours) in references or overlap(ours, again)]
        return references, held

    def _verified(self) -> tuple[Trace, Replay] | None:
        """Reads everything again, to see that the call has changed none of it."""
        try:
            replay = self.reader.replay(self._roots, self._steps, frozenset(), self._limits)
        except Exception:
            return None
        summaries = self._summaries
        ignored: frozenset[int] = frozenset()
        if digest(replay.summaries) != digest(summaries):
            pairs = enumerate(zip(replay.summaries[1:], summaries[1:], strict=True))
            ignored = frozenset(place for place, (a, b) in pairs if digest(a) != digest(b))
        files = {path: v for path, v in self._files.items() if file_version(path) == v}
        if not self.is_declared and (ignored or len(files) < len(self._files) or self.drawn_from()):
            return None
        kept = [None if place - 1 in ignored else each for place, each in enumerate(summaries)]
        return Trace(self._steps, ignored, files, digest([kept, self._circumstances()])), replay

    def _add(self, step: Step, value: Any, summary: Any) -> int:
        if len(self._steps) == _MAX_STEPS and not self.is_declared:
            self.close()
        self._steps.append(step)
        self._summaries.append(summary)
        self._values.append(value)
        return len(self._values) - 1

    def _register(self, value: Any, number: int) -> None:
        if is_atom(value):
            return
        self._kept.append((value, number))
        # Later steps are taken from the first place where it was found.
        first = self.numbers.setdefault(id(value), number)
        if first != number and (key := (first, SAME, number)) not in self._taken:
            self._taken[key] = self._add(key, None, True)


def _is_data(value: Any) -> bool:
    is_table_or_image = module_of(value).startswith(("pandas", "PIL"))
    is_record = issubclass(type(value), tuple | types.SimpleNamespace)
    return type(value) in DATA or is_record or is_table_or_image


def _count_waits() -> int:
    """Returns how often this process has had to wait, as for a disk. Being preempted is no wait."""
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
