"""The text of `--help` and `--mode=config`: which configs are shipped, and what their keys mean.

A key's meaning is the comment beside or above its default, which is read from the config's source.
"""

import ast
import inspect
import io
import runpy
import textwrap
import tokenize
from collections.abc import Iterable, Iterator, Set
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxtrain.config.defaults import base_config
from jaxtrain.config.loading import flatten, shipped_configs

_COMMENT_COLUMN = 48
_MAX_VALUE_LENGTH = 400
_PRESET_INDENT = " " * 15


def format_recipes() -> str:
    """Lists the shipped configs, each with the first sentence of its docstring and its presets."""
    lines = []
    for name, path in shipped_configs().items():
        module = runpy.run_path(str(path))
        first_line = module["__doc__"].splitlines()[0]
        first_sentence = first_line.partition(". ")[0].rstrip(".")
        lines.append(f"  {name:<10} {first_sentence}.")
        presets = ", ".join(module["PRESETS"])
        lines += textwrap.wrap(presets, 120, initial_indent=_PRESET_INDENT, subsequent_indent=_PRESET_INDENT)
    return "\n".join(lines)


def format_config(config: ConfigDict, file: Path | None) -> str:
    """Lists every key with its value and its meaning, in the order of the source. `file` is the config's, if known."""
    files = [path for name, path in shipped_configs().items() if f"recipes.{name}." in config.task]
    if file:
        files.append(file)
    values = flatten(config)
    sections = {section for key in values for section in _sections_of(key)}
    meanings = _read_meanings(files, {*values, *sections})
    positions = {key: position for position, key in enumerate(meanings)}

    def source_order(key: str) -> list[tuple[int, str]]:
        return [(positions.get(name, len(positions)), name) for name in (*_sections_of(key), key)]

    lines = []
    for key in sorted([*values, *sections], key=source_order):
        meaning = meanings.get(key, "")
        if key in values:
            lines.append(_setting_line(key, values[key], meaning))
        elif "." not in key:
            lines += ["", _heading(key, meaning)]
        elif meaning:
            lines.append(_heading(key, meaning))
    return "\n".join(lines)


def _sections_of(key: str) -> list[str]:
    """Returns the sections that enclose a key: `a` and `a.b` for `a.b.c`."""
    parts = key.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts))]


def _heading(section: str, meaning: str) -> str:
    return f"# {section}: {meaning}" if meaning else f"# {section}"


def _setting_line(key: str, value: Any, meaning: str) -> str:
    """Formats a setting as it would be typed after `--config.`, followed by its meaning."""
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    if len(text) > _MAX_VALUE_LENGTH:
        text = f"{text[:_MAX_VALUE_LENGTH]}..."
    setting = f"{key}={text}"
    return f"{setting:<{_COMMENT_COLUMN}}  # {meaning}" if meaning else setting.rstrip()


def _read_meanings(files: Iterable[Path], keys: Set[str]) -> dict[str, str]:
    """Returns each key's comment. A later file's replaces an earlier one's, unless it sets the key without any."""
    meanings = dict(_SettingsSource(base_config).comments(""))
    for file in files:
        by_function = [dict(_SettingsSource(function).comments("")) for function in _settings_functions(file)]
        # A function that sets keys outside `keys` is another model's, so it has the least say.
        for comments in sorted(by_function, key=lambda comments: comments.keys() <= keys):
            meanings |= {key: comment or meanings.get(key, "") for key, comment in comments.items()}
    return meanings


def _settings_functions(file: Path) -> Iterator[Any]:
    """Yields the functions of a config file that may define settings: `get_config`, and those without arguments."""
    for function in filter(inspect.isfunction, runpy.run_path(str(file)).values()):
        code = function.__code__
        if code.co_filename == str(file) and (code.co_name == "get_config" or not code.co_argcount):
            yield function


class _SettingsSource:
    """The source of a function that builds settings with `dict(...)`, `config.a = ...` and `.update(...)`."""

    def __init__(self, function: Any):
        self._globals = function.__globals__
        text = Path(function.__code__.co_filename).read_text(encoding="utf-8")
        definitions = (node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef))
        self._body = next((node.body for node in definitions if node.name == function.__name__), [])

        # Both are indexed by the number of the line that the comment describes.
        self._comments_above: dict[int, str] = {}
        self._comments_beside: dict[int, str] = {}
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type != tokenize.COMMENT:
                continue
            line = token.start[0]
            comment = token.string[2:]
            if token.line.lstrip().startswith("#"):
                block_so_far = self._comments_above.pop(line, "")
                self._comments_above[line + 1] = f"{block_so_far} {comment}".lstrip()
            else:
                self._comments_beside[line] = comment

    def comments(self, prefix: str) -> Iterator[tuple[str, str]]:
        """Yields each dotted key that the function sets, with its comment. Keys that it returns get the `prefix`."""
        for statement in self._body:
            match statement:
                case ast.Assign([ast.Attribute() as target], value):
                    yield from self._comments_of_key(_dotted_key(target), value, statement.lineno)
                case ast.Return(ast.expr() as value):
                    yield from self._comments_inside(value, prefix)
                case ast.Expr(ast.Call(ast.Attribute(section, "update")) as call):
                    yield from self._comments_inside(call, f"{_dotted_key(section)}.".lstrip("."))

    def _comments_of_key(self, key: str, value: ast.expr, line: int) -> Iterator[tuple[str, str]]:
        # A comment is used up, so that only the first of several keys on a line gets it.
        above = self._comments_above.pop(line, "")
        beside = self._comments_beside.pop(line, "")
        yield key, " ".join(filter(None, (above, beside)))
        yield from self._comments_inside(value, f"{key}.")

    def _comments_inside(self, node: ast.expr, prefix: str) -> Iterator[tuple[str, str]]:
        match node:
            case ast.BinOp(left, ast.BitOr(), right):
                yield from self._comments_inside(left, prefix)
                yield from self._comments_inside(right, prefix)
            case ast.Call(ast.Name(name)) if inspect.isfunction(self._globals.get(name)):
                yield from _SettingsSource(self._globals[name]).comments(prefix)
            case ast.Call(ast.Name("dict" | "ConfigDict") | ast.Attribute(attr="update"), arguments, keywords):
                unpacked = [keyword.value for keyword in keywords if not keyword.arg]
                for argument in [*arguments, *unpacked]:
                    yield from self._comments_inside(argument, prefix)
                for keyword in keywords:
                    if keyword.arg:
                        yield from self._comments_of_key(f"{prefix}{keyword.arg}", keyword.value, keyword.lineno)


def _dotted_key(node: ast.expr) -> str:
    """Returns `a.b` for the expression `config.a.b`."""
    return ast.unparse(node).partition(".")[2]
