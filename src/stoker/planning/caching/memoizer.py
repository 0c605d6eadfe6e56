"""`Memoizer`, which answers calls from the cache, and decides which calls are worth storing."""

import functools
import pathlib
import pickle
import sys
import threading
import types
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

import torch

from stoker.planning.caching import recording, snapshots
from stoker.planning.caching.cache import Cache, Inventory
from stoker.planning.caching.effects import Effect, declaration_of, is_draw
from stoker.planning.caching.hook import RESTORED, Hook, perform
from stoker.planning.caching.instrumenting import instrumented
from stoker.planning.caching.keys import Keys
from stoker.planning.caching.library_calls import Draws
from stoker.planning.caching.recorder import (
    LIMITS,
    RETURN,
    Recorder,
    Result,
    Saved,
    Saving,
)
from stoker.planning.caching.recording import RECORDERS, Arguments, Keywords
from stoker.planning.caching.store import Entry
from stoker.planning.caching.summaries import Summariser, digest
from stoker.planning.caching.trace import CONTENT, SAME, Reader, Replay, Split, Trace
from stoker.planning.caching.versions import file_version
from stoker.planning.calls import dispatch
from stoker.randomness.generators import Generators, global_generators

#: Set while a loader with a cache makes a batch.
ACTIVE: "ContextVar[Memoizer | None]" = ContextVar("memoizer", default=None)

# How many calls of a function try all of its boundaries. The first is slow, and has no say.
_TRIALS = 4
# After this many calls in a row with nothing to store, a function is left alone for a while.
_MAX_FAILURES = 4
# That while is this many times as long as the last of those calls.
_PAUSE = 200


@dataclass(slots=True)
class _Site:
    """What one function's calls have shown."""

    #: The function or its code, held so that its `id` stays its own.
    subject: Any
    trials: int = 0
    #: The boundaries that have been the best.
    wanted: set[int] = field(default_factory=set)
    failures: int = 0
    paused_until: float = 0.0
    #: How many more continuations hand their calls to the dispatcher, unless one reaches a rule.
    tries: int = 4
    #: The size and the description of its latest entry.
    size: int = 0
    what: str = ""


class _Hit(NamedTuple):
    """What a call's entry held."""

    boundary: int
    values: Any


class Memoizer:
    """One worker's use of the cache in one epoch."""

    def __init__(
        self,
        cache: Cache,
        inventory: Inventory,
        find_generators: Callable[[], Generators],
        *,
        is_dry_run: bool = False,
    ) -> None:
        """`find_generators` gives those that a `@cached` function is checked not to draw from."""
        self._cache = cache
        self._store = cache.store
        self._find_generators = find_generators
        self.summariser = Summariser(cache.generation)
        self.reader = Reader(self.summariser)
        self._keys = Keys(cache, inventory, self.summariser)
        self._sites: dict[int, _Site] = {}
        #: Whether the current sample may have drawn, so that arguments may never come again.
        self.has_drawn = True
        self._is_dry_run = is_dry_run

    def use_splits(self, splits: list[Split]) -> None:
        """Lets recordings split these transforms."""
        self.reader.splits = {id(split.whole): split for split in splits}

    def run(self, fetch: Callable[[Any], Any], indices: Any) -> Any:
        """Returns `fetch(indices)`, as the memoizer of the calls in it."""
        outer = ACTIVE.get()
        try:
            ACTIVE.set(self)
            return fetch(indices)
        finally:
            ACTIVE.set(outer)

    def stand_in(self, function: Any) -> Callable[..., Any] | None:
        """Returns what answers a function's calls from the cache, unless that is not worthwhile."""
        declaration = declaration_of(function)
        if declaration is None and type(function) is not types.FunctionType:
            self.has_drawn = self.has_drawn or is_draw(function)
            return None
        subject = function.__code__ if declaration is None else function
        if (site := self._sites.get(id(subject))) is None:
            site = self._sites[id(subject)] = _Site(subject)
            is_reader = declaration is not None and declaration.effect is Effect.READS
            is_wrapper = function.__module__ == torch.utils.data.Dataset.__module__
            if not is_reader and (declaration or is_wrapper or not instrumented(function, Hook)):
                site.paused_until = float("inf")
        if site.paused_until and perf_counter() < site.paused_until:
            return None
        return functools.partial(self._call, site, function)

    def call_declared(self, function: Any, arguments: Arguments, keywords: Keywords) -> Any:
        """Makes a call of a `@cached` function."""
        name = getattr(function, "__qualname__", repr(function))
        what = f"the results of {name}"
        key = self._keys.of_declared(function, arguments, keywords)
        roots = [function, *arguments, *keywords.values()]
        if key is not None and (hit := self._look_up(key.data, roots, None, what)) is not None:
            return hit.values
        recorder = Recorder(roots, self.reader, self._find_generators(), tuple, is_declared=True)
        problem = "draws a random number"
        try:
            result = _record(recorder, function, arguments, keywords)
            moved = recorder.drawn_from()
            # Libraries draw from `random` on their threads. A traced call of it has raised by now.
            is_unsure = moved == {"random"} and threading.active_count() > 1
            has_drawn = bool(moved) and not (is_unsure and instrumented(function, Hook))
        except Draws as draw:
            problem += f" through {draw}()"
            has_drawn = True
        except snapshots.Unstorable as error:
            raise TypeError(
                f"{name} is @stoker.cached, but its result cannot be pickled ({error}). Return "
                "arrays, tensors, images or plain Python values."
            ) from error
        if has_drawn:
            raise RuntimeError(
                f"{name} is @stoker.cached, but it {problem}, which a stored result would not do "
                "again. Move the draw out of it, or use a generator seeded from its arguments."
            )
        best = recorder.best
        self._cache.count_miss(what, best.size if best else 0)
        if (
            key is not None
            and best is not None
            and not moved
            and (key.is_identified or not recorder.is_partial)
        ):
            self._store.put(key.data, best.header, *best.body)
        return result

    def _call(self, site: _Site, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        start = perf_counter()
        key = self._keys.of_call(function, arguments, keywords, has_drawn=self.has_drawn)
        roots = [function, *arguments, *keywords.values()]
        if key is None:
            self._count_failure(site, start)
        elif not self._is_dry_run and (hit := self._look_up(key, roots, site, "")) is not None:
            site.failures = 0
            dispatch.count_hit()
            if hit.boundary == RETURN:
                return hit.values
            return _continuation(site, function, arguments, keywords, *hit)()
        elif site.trials < _TRIALS or not site.wanted or self._store.has_room(site.size):
            return self._call_recorded(site, key, function, arguments, keywords)
        else:
            self._cache.count_miss(site.what, site.size)
            dispatch.count_hit()
        if recording.open_recorders():
            return perform(function, arguments, keywords)
        return dispatch.unmemoized(function)(*arguments, **keywords)

    def _call_recorded(
        self, site: _Site, key: bytes, function: Any, arguments: Arguments, keywords: Keywords
    ) -> Any:
        start = perf_counter()
        is_trial = site.trials < _TRIALS or site.failures > 0 or not site.wanted
        recorder = Recorder(
            [function, *arguments, *keywords.values()],
            self.reader,
            global_generators(),
            _circumstances,
            wanted=None if is_trial else site.wanted,
            is_first=not site.trials,
            is_dry_run=self._is_dry_run,
        )
        recorder.continuation = functools.partial(
            _continuation, site, function, arguments, keywords
        )
        try:
            return _record(recorder, function, arguments, keywords)
        finally:
            results = recorder.inner
            best = recorder.best
            covered = [each.candidate.saving for each in results[: best.inner_calls if best else 0]]
            of_inner = Saving(
                sum(each.seconds for each in covered), sum(each.weight for each in covered)
            )
            if best is None or not best.saving.is_better(of_inner):
                self._count_failure(site, start)
            else:
                site.wanted = {best.boundary} | (site.wanted if site.trials > 1 else set())
                site.failures = 0
                site.size = best.size
                site.what = self._describe(function, best.boundary)
                results = [Result(key, site.what, best), *results[best.inner_calls :]]
            site.trials += 1
            self._pass_on(results)

    def _pass_on(self, results: list[Result]) -> None:
        """Stores the results, unless a call around this one may yet store all of its work."""
        if outer := [each for each in recording.open_recorders() if not each.is_declared]:
            outer[-1].inner += results
            return
        for key, what, candidate in results:
            dispatch.count_hit()
            self._cache.count_miss(what, candidate.size)
            self._store.put(key, candidate.header, *candidate.body)

    def _look_up(self, key: bytes, roots: list[Any], site: _Site | None, what: str) -> _Hit | None:
        """`site` is None for a `@cached` function, and `what` then describes its results."""
        if (entry := self._store.get(key)) is None:
            return None
        trace, *rest = pickle.loads(entry.header)
        saved = Saved(Trace(*trace), *rest)
        if (replay := self._replay(saved.trace, roots, is_declared=site is None)) is None:
            self._store.discard(entry)
            return None
        hit = _Hit(saved.boundary, _load(saved, entry, replay))
        if not self._store.is_intact(entry):
            return None
        size = len(entry.header) + len(entry.body)
        if site is not None:
            if saved.boundary not in site.wanted or not site.what:
                site.wanted.add(saved.boundary)
                site.what = self._describe(roots[0], saved.boundary)
            site.size = size
        self._cache.count_hit(site.what if site else what, size, saved.seconds)
        for recorder in recording.open_recorders():
            _add_reads(recorder, saved.trace, replay)
        return hit

    def _replay(self, trace: Trace, roots: list[Any], *, is_declared: bool) -> Replay | None:
        """Reads all that the stored call read. Returns None if any of it has changed."""
        try:
            replay = self.reader.replay(roots, trace.steps, trace.ignored, LIMITS[is_declared])
        except Exception:
            return None
        if digest([replay.summaries, () if is_declared else _circumstances()]) != trace.digest:
            return None
        is_current = all([file_version(path) == known for path, known in trace.files.items()])
        return replay if is_current else None

    def _describe(self, function: Any, boundary: int) -> str:
        if (declaration := declaration_of(function)) is not None:
            return f"the results of {declaration.name}"
        code = instrumented(function, Hook)
        if code is None or boundary == RETURN:
            return f"the results of {function.__qualname__}"
        file = pathlib.Path(function.__code__.co_filename).name
        return f"{function.__qualname__}, up to {file}:{code.boundaries[boundary].line}"

    @staticmethod
    def _count_failure(site: _Site, start: float) -> None:
        site.failures += 1
        if site.failures >= _MAX_FAILURES:
            now = perf_counter()
            site.paused_until = now + _PAUSE * max(now - start, 1e-4)


def _continuation(
    site: _Site,
    function: Any,
    arguments: Arguments,
    keywords: Keywords,
    boundary: int,
    live: dict[str, Any],
) -> Callable[[], Any]:
    """Returns what runs a call from a boundary on."""
    code = instrumented(function, Hook)
    assert code is not None
    dispatcher = dispatch.ACTIVE.get()
    assert dispatcher is not None
    resumed = dispatch.twin_of(function, code.resuming(boundary, dispatches=site.tries > 0))

    def go_on() -> Any:
        hits = dispatcher.hits
        RESTORED.set(live)
        result = resumed(*arguments, **keywords)
        site.tries = site.tries - 1 if dispatcher.hits == hits else 256
        return result

    return go_on


def _record(recorder: Recorder, function: Any, arguments: Arguments, keywords: Keywords) -> Any:
    """Makes a call with one more recorder, and offers that the result."""
    outer = RECORDERS.get()
    if (code := instrumented(function, Hook)) is not None:
        recorder.boundaries = code.boundaries
    if recorder.is_declared:
        recorder.wanted = {RETURN}
    try:
        RECORDERS.set((*outer, recorder))
        result = perform(function, arguments, keywords)
        if recorder.is_open and (recorder.wanted is None or RETURN in recorder.wanted):
            before = recorder.overhead
            recorder.offer(RETURN, result)
            for each in outer:
                each.overhead += recorder.overhead - before
        return result
    finally:
        RECORDERS.set(outer)


def _load(saved: Saved, entry: Entry, replay: Replay) -> Any:
    def resolve(reference: Any) -> Any:
        if type(reference) is int:
            return replay.values[reference]
        return replay.members[reference[0]][reference[1]]

    return snapshots.load(saved.description, entry.body, resolve)


def _add_reads(recorder: Recorder, trace: Trace, replay: Replay) -> None:
    """Tells the recorder of an outer call what an inner one would have read."""
    if not recorder.is_declared:
        recorder.close()  # The inner call has been found the better one to store.
        return
    values = replay.values
    first = len(values) - len(trace.steps)
    for place, (parent, kind, operand) in enumerate(trace.steps):
        if place in trace.ignored and kind == CONTENT:
            continue
        if kind == CONTENT:
            recorder.use(values[parent])
        elif kind != SAME:
            recorder.note(values[parent], kind, operand, values[first + place])
    for path, version in trace.files.items():
        recorder.depend_on(path, version)


def _circumstances() -> list[Any]:
    """Returns the libraries' settings that can change a pure function's result."""
    settings = [str(torch.get_default_dtype()), torch.get_num_threads()]
    for module, name in (
        ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"),
        ("PIL.Image", "MAX_IMAGE_PIXELS"),
    ):
        settings.append(repr(getattr(sys.modules.get(module), name, None) or None))
    return settings
