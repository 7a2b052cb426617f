"""The exceptions that end a command with a message, and helpers that word such messages."""

import difflib
import importlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

_IN_A_CHECKOUT = (Path(__file__).parent.parent / "pyproject.toml").exists()
COMMAND = "python main.py" if _IN_A_CHECKOUT else "jaxtrain"  # How this installation's command line is started.
_MAX_LISTED_CHOICES = 20


class UsageError(Exception):
    """A flag, a setting or a file from the user is wrong.

    The command line prints the message without a traceback and exits with status 2. Raise it in your own task too, with
    a message that names the setting or the file and says what to do.
    """


class NothingToScore(UsageError):
    """The data has no held-out labels.

    Raise it from `Task.evaluator`. Training then warns and goes on without evaluation, while `--mode=eval` and
    `--mode=score` end as for any `UsageError`.
    """


class Failure(Exception):
    """A command could not finish although its input was valid, for example because the disk is full.

    The command line prints the message without a traceback and exits with status 1.
    """


class Diverged(Failure):
    """The loss or the gradients stayed non-finite through all of `divergence.rollbacks`.

    The message names the examples and modules involved, and `diagnosis.json` in the run folder has the details.
    """


class LeaseLost(Failure):
    """Another trainer has taken over the run folder or its mirror, so this one must write nothing more."""


class Interrupted(Exception):
    """Ctrl-C or SIGTERM stopped training, after the current step was saved. The same call resumes the run.

    Args:
      signal_number: the signal that was received.
      step: the step that was saved.
      best: a sentence about the best score so far, with a leading space, or "".

    Attributes:
      exit_status: 128 plus the signal's number, which the command line exits with.
    """

    def __init__(self, signal_number: int, step: int, best: str = ""):
        super().__init__(f"Stopped and saved at step {step}.{best} Run the same command to go on.")
        self.exit_status = 128 + signal_number


def require_writable(flag: str, path: Path) -> None:
    """Refuses a folder that neither is writable nor can be created. `flag` is the setting that named it."""
    nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"Cannot write {flag}: {nearest} is not a writable folder.")


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Imports an optional dependency, or says how to install the `extra` that provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if _IN_A_CHECKOUT:
            advice = f"In the checkout, run: .venv/bin/uv pip install -e '.[{extra}]'"
        else:
            advice = f"Run: pip install 'jaxtrain[{extra}]'"
        raise UsageError(f"{purpose} needs the `{extra}` extra ({error}). {advice}") from error


def unknown_name_error(kind: str, name: object, valid: Iterable[str]) -> UsageError:
    """Returns the error for a name that is not among the `valid` ones. It lists the closest matches first."""
    valid = list(valid)
    closest = difflib.get_close_matches(str(name), valid, n=3)
    closest.sort(key=lambda choice: choice[:1] != str(name)[:1])  # The first letter is seldom the wrong one.
    if len(valid) > _MAX_LISTED_CHOICES and closest:
        return UsageError(f"Unknown {kind} {name!r}. Did you mean: {', '.join(closest)}?")
    choices = closest + [choice for choice in valid if choice not in closest]
    return UsageError(f"Unknown {kind} {name!r}. Choose from: {', '.join(choices)}.")


def require_choice(kind: str, name: str, valid: Collection[str]) -> None:
    """Refuses a name that is not among the `valid` ones. `kind` says what it names, and is usually a config key."""
    if name not in valid:
        raise unknown_name_error(kind, name, valid)


def join_first_few(names: Iterable[str], limit: int = 5) -> str:
    """Joins the first few names for a message, and counts the rest: "a, b and 7 more"."""
    names = list(names)
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
