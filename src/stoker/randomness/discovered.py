"""`DiscoveredGenerators`: the generators that a dataset, its transforms or a sampler hold."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from torch.utils.data import Dataset

from stoker._types import Reduction, UserObject
from stoker.objects import members
from stoker.randomness import search
from stoker.randomness.generators import GENERATOR_TYPES, Generators, adapt, state_owner
from stoker.randomness.search import Member, Search

#: More generators than this are too many to read or to seed for every batch.
MAX_CHEAP_GENERATORS = 16


class DiscoveredGenerators(Generators):
    """The generators that `roots` can reach, named by paths such as `dataset.transform.rng`.

    Nothing in `excluded` is searched. Entries that a caller adds are left alone by `refresh`.
    """

    def __init__(self, excluded: Iterable[object] = (), **roots: UserObject) -> None:
        super().__init__()
        self.roots = roots
        #: The names of those that are not reached through a callable, and so are no transform's.
        self.direct: set[str] = set()
        #: The object that holds each generator's state, by name.
        self.owners: dict[str, UserObject] = {}
        self._excluded = set(map(id, excluded))
        self._last_search: tuple[list[int], list[int]] | None = None
        self.refresh()

    def __reduce__(self) -> Reduction:
        return type(None), ()  # A worker that is not forked looks for its own.

    def clone(self) -> "DiscoveredGenerators":
        """Returns a copy that can be refreshed or added to without changing this one."""
        clone = DiscoveredGenerators.__new__(DiscoveredGenerators)
        clone.update(self)
        vars(clone).update(vars(self))
        return clone

    def refresh(self) -> list[str]:
        """Searches again, and returns the names of the generators that are new or replaced."""
        found = Search(self.roots.values(), self._excluded)
        outline = [*found.generators], found.widths
        if outline == self._last_search or not (found.generators or self.owners):
            return []
        before = self.owners
        self.owners, self.direct = _name_generators(self.roots, found)
        self._last_search = outline
        for name in before.keys() - self.owners.keys():
            del self[name]
        changed = [name for name, owner in self.owners.items() if before.get(name) is not owner]
        self.update({name: adapt(self.owners[name]) for name in changed})
        return changed


def _name_generators(
    roots: dict[str, UserObject], found: Search
) -> tuple[dict[str, UserObject], set[str]]:
    """Names each generator by its shortest path. Seeds and saved states rest on these names."""
    owners: dict[str, UserObject] = {}
    direct: set[str] = set()
    unvisited = found.seen | found.generators.keys()
    queue = deque((name, root, True) for name, root in roots.items())
    # Paths through globals and unusual keys, which name only what no other path leads to.
    later: deque[tuple[str, Any, bool]] = deque()
    while len(owners) < len(found.generators) and (queue or later):
        path, obj, is_direct = (queue or later).popleft()
        if issubclass(type(obj), GENERATOR_TYPES):
            obj = state_owner(obj)
        if id(obj) not in unvisited:
            continue
        unvisited.remove(id(obj))
        if id(obj) in found.generators:
            owners[path] = obj
            if is_direct:
                direct.add(path)
            continue
        is_direct &= not callable(obj) or issubclass(type(obj), Dataset)
        held, read = found.members_of(obj)
        usual, unusual = _items(obj, found)
        queue += [(path + step, member, is_direct) for step, member in held + usual]
        later += [(path + step, member, is_direct) for step, member in read + unusual]
    return owners, direct


def _items(obj: UserObject, found: Search) -> tuple[list[Member], list[Member]]:
    """Returns a container's members: under an int or a str, and by position under any other key."""
    if not members.is_container(obj):
        return [], []
    is_searched_whole = members.size_of(obj) <= search.SHORT or id(obj) in found.whole
    pairs = list(members.items(obj, None if is_searched_whole else search.HEAD))
    usual = [(f"[{key!r}]", member) for key, member in pairs if type(key) in (int, str)]
    unusual = [
        (f"[#{position}]", member)
        for position, (key, member) in enumerate(pairs)
        if type(key) not in (int, str)
    ]
    return usual, unusual
