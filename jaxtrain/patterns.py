"""Glob patterns over the dotted names of config keys and parameters. A `*` also matches dots."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Returns whether any pattern matches the whole name."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)
