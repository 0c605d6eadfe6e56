"""Refusing a release of a framework on which an adapter could resume in the wrong place."""

import operator
import re
from types import ModuleType


def release(version: str) -> tuple[int, ...]:
    """Returns a version's major and minor numbers, so that a prerelease counts as its release."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def require_release(package: ModuleType, oldest: str) -> None:
    """Raises an `ImportError` if the installed `package` is older than the release `oldest`."""
    if release(package.__version__) < release(oldest):
        name = package.__name__
        raise ImportError(
            f"{name} {package.__version__} is installed, and Stoker's adapter needs {oldest} or "
            f"later. Upgrade it: pip install '{name}>={oldest}'"
        )


def require_names(package: ModuleType, holder: object, *names: str) -> None:
    """Raises an error unless `holder`, an object of `package`, has each of the dotted `names`.

    To set or override a name that a release has dropped would do nothing, without an error.
    """
    for name in names:
        try:
            operator.attrgetter(name)(holder)
        except AttributeError:
            kind = holder if isinstance(holder, type) else type(holder)
            raise unsupported(package, f"its {kind.__name__} has no `{name}`") from None


def unsupported(package: ModuleType, reason: str) -> RuntimeError:
    """Returns the error for a release of `package` that does not work as the adapter expects."""
    return RuntimeError(
        f"Stoker's adapter cannot resume exactly with {package.__name__} {package.__version__}: "
        f"{reason}. Upgrade Stoker, or install an earlier release of {package.__name__}."
    )
