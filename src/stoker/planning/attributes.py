"""Looking attributes up as Python does, without running any descriptor or other user code."""

import abc
import collections
import enum
import types
from typing import Any

from stoker.planning.refusals import NoPlan

MISSING: Any = object()

_PLAIN_LOOKUP: Any = object.__getattribute__
_TUPLE_LOOKUP: Any = tuple.__getattribute__
# The descriptors of a named tuple's fields, and of `__slots__`.
_FIELDS = (type(vars(collections.namedtuple("Pair", "a b"))["a"]), types.MemberDescriptorType)


def class_attribute(kind: type, name: str, *, after: type | None = None) -> Any:
    """Returns an attribute as a class stores it, or `MISSING`. `after` is as for `super()`."""
    bases = kind.__mro__
    for base in bases if after is None else bases[bases.index(after) + 1 :]:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def attribute(owner: Any, name: str) -> Any:
    """Returns `owner.name`, or the `Property` that would compute it. Raises if it is unsure."""
    kind: Any = type(owner)
    if kind is types.ModuleType:
        value = owner.__dict__.get(name, MISSING)
    elif kind.__getattribute__ in (_PLAIN_LOOKUP, _TUPLE_LOOKUP) or kind is types.SimpleNamespace:
        if (stored := class_attribute(kind, name)) is MISSING or type(stored) in _FIELDS:
            value = _PLAIN_LOOKUP(owner, name)  # This runs no code.
        else:
            is_data = hasattr(type(stored), "__set__") or hasattr(type(stored), "__delete__")
            is_data &= hasattr(type(stored), "__get__")
            value = MISSING if is_data else instance_dict(owner).get(name, MISSING)
            value = _bound(stored, owner, kind) if value is MISSING else value
    elif kind is super:
        if type(owner.__self__) is not owner.__self_class__:
            raise NoPlan("super() is compiled in the methods of an instance")
        return super_attribute(owner.__self__, (owner.__thisclass__, name))
    elif kind in (type, abc.ABCMeta) and not hasattr(kind, name):
        value = _bound(class_attribute(owner, name), MISSING, owner)
    elif kind is enum.EnumMeta:
        value = owner.__members__.get(name, MISSING)
    else:
        raise NoPlan(f"the attributes of a {kind.__name__} are not compiled")
    if value is MISSING:
        raise NoPlan(f"{name} is not a stored attribute")
    return value


def super_attribute(this: Any, place: tuple[type, str]) -> Any:
    """Like `attribute`, for `super(base, this).name`. `place` has the base and the name."""
    base, name = place
    if (stored := class_attribute(type(this), name, after=base)) is MISSING:
        raise NoPlan(f"{name} is not a stored attribute")
    return _bound(stored, this, type(this))


def stored_attribute(owner: Any, name: str) -> Any:
    """Returns `owner.name`. Raises if a property would compute it."""
    if type(value := attribute(owner, name)) is Property:
        raise NoPlan(f"{name} is a property of each record")
    return value


def instance_dict(owner: Any) -> dict[str, Any]:
    """Returns an object's `__dict__`, or an empty dict if it has none."""
    getter = class_attribute(type(owner), "__dict__")
    is_plain = type(getter) in (types.GetSetDescriptorType, types.MemberDescriptorType)
    try:
        return getter.__get__(owner) if is_plain else {}
    except AttributeError:  # A proxy's getter asks the object behind it.
        return {}


def module_of(value: Any) -> str:
    """Returns the name of the module of a value's class. A proxy's class has no string there."""
    return str(type(value).__module__)


def _bound(stored: Any, instance: Any, kind: type) -> Any:
    """What reading a class's attribute through `instance` gives, or if `MISSING` through `kind`."""
    if not hasattr(type(stored), "__get__"):
        return stored
    if type(stored) is staticmethod:
        return stored.__func__
    if type(stored) is classmethod and type(stored.__func__) is types.FunctionType:
        return types.MethodType(stored.__func__, kind)
    if type(stored) is types.FunctionType:
        return stored if instance is MISSING else types.MethodType(stored, instance)
    if type(stored) is property and instance is not MISSING:
        return Property(stored.fget, instance)
    raise NoPlan(f"reading a {type(stored).__name__} is not compiled")


class Property:
    """A property that is yet to be computed: its getter, and the object that it was read on."""

    def __init__(self, getter: Any, instance: Any) -> None:
        self.getter = getter
        self.instance = instance

    def __eq__(self, other: Any) -> bool:
        return self.getter is other.getter and self.instance is other.instance
