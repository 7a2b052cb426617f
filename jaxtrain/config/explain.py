"""Configs for people to read: which are shipped, and what their keys mean."""

import ast
import inspect
import runpy
import textwrap
import tokenize
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxtrain.config.defaults import base_config
from jaxtrain.config.loading import flatten, shipped_configs

_WIDEST_VALUE, _LONGEST_VALUE = 48, 400


def recipes() -> str:
    """Each shipped config, with its first sentence and its presets."""
    lines = []
    for name, path in shipped_configs().items():
        module = runpy.run_path(str(path))
        lines.append(f"  {name:<10} {module['__doc__'].splitlines()[0].partition('. ')[0].rstrip('.')}.")
        lines += textwrap.wrap(", ".join(module["PRESETS"]), 120, initial_indent=" " * 15, subsequent_indent=" " * 15)
    return "\n".join(lines)


def explained(config: ConfigDict, file: Path | None) -> str:
    """Each key and its value, with the comment beside its default."""
    shipped = [path for name, path in shipped_configs().items() if f"recipes.{name}." in config.task]
    meanings = _meanings([*shipped, file] if file else shipped)
    values, lines = flatten(config), []
    groups = {key.rsplit(".", depth)[0] for key in values for depth in range(1, key.count(".") + 1)}
    places = {key: place for place, key in enumerate(meanings)}

    def in_source_order(key: str) -> list[tuple[int, str]]:
        parts = key.split(".")
        return [(places.get(".".join(parts[:end]), len(places)), parts[end - 1]) for end in range(1, len(parts) + 1)]

    for key in sorted([*values, *groups], key=in_source_order):
        meaning = meanings.get(key, "")
        if key in values:
            lines.append(f"{f'{key}={_typed(values[key])}':<{_WIDEST_VALUE}}{meaning and '  # '}{meaning}".rstrip())
        elif meaning or "." not in key:
            lines += [*[""] * ("." not in key), f"# {key}{meaning and ': '}{meaning}"]
    return "\n".join(lines)


def _typed(value: Any) -> str:
    """As it would follow `--config.KEY=`."""
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def _meanings(files: Iterable[Path]) -> dict[str, str]:
    """From `get_config` and the functions without arguments. A later comment wins, and silence does not."""
    found = dict(_Source(base_config).keys(""))
    for file in files:
        for function in filter(inspect.isfunction, runpy.run_path(str(file)).values()):
            code = function.__code__
            if code.co_filename == str(file) and (code.co_name == "get_config" or not code.co_argcount):
                found |= {key: meaning or found.get(key, "") for key, meaning in _Source(function).keys("")}
    return found


class _Source:
    """A function that builds settings, out of `dict(...)`, `config.a = ...`, `.update(...)` and others like it."""

    def __init__(self, function: Any):
        self._names, file = function.__globals__, Path(function.__code__.co_filename)
        text = file.read_text(encoding="utf-8")
        self._body = next(
            (x.body for x in ast.parse(text).body if isinstance(x, ast.FunctionDef) and x.name == function.__name__), []
        )
        tokens = tokenize.generate_tokens(iter(text.splitlines(keepends=True)).__next__)
        comments = [token for token in tokens if token.type == tokenize.COMMENT]
        self._above: dict[int, str] = {}  # By the line that follows a block of comments.
        for comment in (x for x in comments if x.line.lstrip().startswith("#")):
            line = comment.start[0]
            self._above[line + 1] = f"{self._above.pop(line, '')} {comment.string[2:]}".lstrip()
        self._beside = {x.start[0]: x.string[2:] for x in comments if not x.line.lstrip().startswith("#")}

    def keys(self, prefix: str) -> Iterator[tuple[str, str]]:
        for statement in self._body:
            match statement:
                case ast.Assign([ast.Attribute() as target], value):
                    yield from self._key(_dotted(target), value, statement.lineno)
                case ast.Return(ast.expr() as value):
                    yield from self._inside(value, prefix)
                case ast.Expr(ast.Call(ast.Attribute(owner, "update")) as call):
                    yield from self._inside(call, f"{_dotted(owner)}.".lstrip("."))

    def _key(self, key: str, value: ast.expr, line: int) -> Iterator[tuple[str, str]]:
        """Of several keys on one line, the first gets its comments."""
        yield key, " ".join(filter(None, (self._above.pop(line, ""), self._beside.pop(line, ""))))
        yield from self._inside(value, f"{key}.")

    def _inside(self, node: ast.expr, prefix: str) -> Iterator[tuple[str, str]]:
        match node:
            case ast.BinOp(left, ast.BitOr(), right):
                yield from (*self._inside(left, prefix), *self._inside(right, prefix))
            case ast.Call(ast.Name(name)) if inspect.isfunction(self._names.get(name)):
                yield from _Source(self._names[name]).keys(prefix)
            case ast.Call(ast.Name("dict" | "ConfigDict") | ast.Attribute(attr="update"), arguments, keywords):
                for argument in [*arguments, *(x.value for x in keywords if not x.arg)]:
                    yield from self._inside(argument, prefix)
                for keyword in (x for x in keywords if x.arg):
                    yield from self._key(f"{prefix}{keyword.arg}", keyword.value, keyword.lineno)


def _dotted(node: ast.expr) -> str:
    """`config.a.b` as `a.b`."""
    return ast.unparse(node).partition(".")[2]
