"""The check that the packages of the `files` extra are installed."""

import importlib.util


def require_files(user: str) -> None:
    """Raises `ImportError`, in the name of the class `user`, if one of them is absent."""
    for package in ("pyarrow", "fsspec", "filelock"):
        if importlib.util.find_spec(package) is None:
            raise ImportError(f"{user} needs {package}. Run: pip install 'stoker[files]'")
