"""The generators that a dataset, its transforms or a sampler hold, by name."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from torch.utils.data import Dataset

from stoker.objects import members
from stoker.randomness import search
from stoker.randomness.generators import GENERATOR_TYPES, Generators, adapt, state_owner
from stoker.randomness.search import Member, Search

#: More generators than this are too many to read or to seed for every batch.
MAX_CHEAP_GENERATORS = 16


class DiscoveredGenerators(Generators):
    """The generators that `roots` can reach, named by paths such as `dataset.transform.rng`.

    Nothing in `apart` is looked into. Entries that are added from outside are left alone.
    """

    def __init__(self, apart: Iterable[object] = (), **roots: Any) -> None:
        super().__init__()
        self.roots = roots
        #: Those that are not reached through anything callable, and so belong to no transform.
        self.direct: set[str] = set()
        #: The object that has each one's state.
        self.cores: dict[str, Any] = {}
        self._apart = set(map(id, apart))
        self._last_search: tuple[list[int], list[int]] | None = None
        self.refresh()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A worker that is not forked looks for its own.

    def clone(self) -> "DiscoveredGenerators":
        """A copy that can be refreshed or added to without changing this one."""
        clone = DiscoveredGenerators.__new__(DiscoveredGenerators)
        clone.update(self)
        vars(clone).update(vars(self))
        return clone

    def refresh(self) -> list[str]:
        """Search again, and return the names of the generators that are new or were replaced."""
        found = Search(self.roots.values(), self._apart)
        outline = [*found.generators], found.widths
        if outline == self._last_search or not (found.generators or self.cores):
            return []
        before = self.cores
        self.cores, self.direct = _name(self.roots, found)
        self._last_search = outline
        for name in before.keys() - self.cores.keys():
            del self[name]
        changed = [name for name, core in self.cores.items() if before.get(name) is not core]
        self.update({name: adapt(self.cores[name]) for name in changed})
        return changed


def _name(roots: dict[str, Any], found: Search) -> tuple[dict[str, Any], set[str]]:
    """Name each generator by its shortest path. Seeds and saved states rest on these names."""
    cores: dict[str, Any] = {}
    direct: set[str] = set()
    unvisited = found.seen | found.generators.keys()
    queue = deque((name, root, True) for name, root in roots.items())
    # Paths through globals and unusual keys, which name only what no other path leads to.
    later: deque[tuple[str, Any, bool]] = deque()
    while len(cores) < len(found.generators) and (queue or later):
        path, obj, is_direct = (queue or later).popleft()
        if issubclass(type(obj), GENERATOR_TYPES):
            obj = state_owner(obj)
        if id(obj) not in unvisited:
            continue
        unvisited.remove(id(obj))
        if id(obj) in found.generators:
            cores[path] = obj
            if is_direct:
                direct.add(path)
            continue
        is_direct &= not callable(obj) or issubclass(type(obj), Dataset)
        usual, unusual = _items(obj, found)
        queue += [(path + step, held, is_direct) for step, held in search.held_by(obj) + usual]
        later += [(path + step, held, is_direct) for step, held in search.read_by(obj) + unusual]
    return cores, direct


def _items(obj: Any, found: Search) -> tuple[list[Member], list[Member]]:
    """A container's members: under an int or a str, and by position under any other key."""
    if not members.is_container(obj):
        return [], []
    is_whole = members.size_of(obj) <= search.SHORT or id(obj) in found.whole
    pairs = list(members.items(obj, None if is_whole else search.HEAD))
    usual = [(f"[{key!r}]", held) for key, held in pairs if type(key) in (int, str)]
    unusual = [
        (f"[#{position}]", held)
        for position, (key, held) in enumerate(pairs)
        if type(key) not in (int, str)
    ]
    return usual, unusual
