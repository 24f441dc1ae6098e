"""The versions of installed packages."""

import importlib.metadata


def of(package: str) -> str | None:
    """Returns a package's version without importing it, or None if it is not installed."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def of_mgpu() -> str:
    """Returns mgpu's own version. A checkout that was never installed has none."""
    return of("mgpu") or "(not installed)"
