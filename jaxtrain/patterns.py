"""Shell-style patterns on dotted names, of config keys and of parameters."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether any pattern matches the whole name."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)
