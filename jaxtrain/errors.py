"""How a command ends when it does not finish."""

import difflib
import importlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

_IN_A_CHECKOUT = (Path(__file__).parent.parent / "pyproject.toml").exists()
COMMAND = "python main.py" if _IN_A_CHECKOUT else "jaxtrain"  # For messages that say what to run.


class UsageError(Exception):
    """The user's input is wrong. The command line prints the message and exits with status 2."""


class NothingToScore(UsageError):
    """The data has no held-out labels. Training goes on without evaluation; `eval` and `score` cannot."""


class Failure(Exception):
    """The command could not finish, for a reason that the message gives in full. The exit status is 1."""


class Diverged(Failure):
    """Training stayed non-finite through its rollbacks."""


class Interrupted(Exception):
    """A signal ended training, after the step was saved."""

    def __init__(self, signal_number: int, step: int, best: str = ""):
        super().__init__(f"Stopped and saved at step {step}.{best} Run the same command to go on.")
        self.exit_status = 128 + signal_number


def require_writable(flag: str, path: Path) -> None:
    """Refuses a folder that neither is writable nor can be made."""
    nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"Cannot write {flag}: {nearest} is not a writable folder.")


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """A module that only an optional extra installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        in_checkout = f"In the checkout, run: .venv/bin/uv pip install -e '.[{extra}]'"
        install = in_checkout if _IN_A_CHECKOUT else f"Run: pip install 'jaxtrain[{extra}]'"
        raise UsageError(f"{purpose} needs the `{extra}` extra ({error}). {install}") from error


def unknown(kind: str, name: object, valid: Iterable[str]) -> UsageError:
    """The error for a name that is not among `valid`, with the nearest ones."""
    valid = list(valid)
    nearest = difflib.get_close_matches(str(name), valid, n=3)
    nearest.sort(key=lambda other: other[:1] != str(name)[:1])  # The first letter is seldom the wrong one.
    if len(valid) > 20 and nearest:
        return UsageError(f"Unknown {kind} {name!r}. Did you mean: {', '.join(nearest)}?")
    ordered = nearest + [other for other in valid if other not in nearest]
    return UsageError(f"Unknown {kind} {name!r}. Choose from: {', '.join(ordered)}.")


def require_choice(kind: str, name: str, valid: Collection[str]) -> None:
    if name not in valid:
        raise unknown(kind, name, valid)


def some(names: Iterable[str], limit: int = 5) -> str:
    """The first few of a long list, for a message."""
    names = list(names)
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
