"""Imports run one way."""

import ast
import graphlib
from pathlib import Path

from tests.support import ROOT

# From the top. A module may import its own layer and those below it. What is not listed lies at the bottom.
LAYERS = ["cli", "calls", "modes", "recipes", "engine", "reports", "weights", "storage", "data", "nn", "config"]


def module_name(path: Path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FILES = {module_name(path): path for path in (ROOT / "jaxtrain").rglob("*.py") if path.parent.name != "configs"}


def imported_modules(path):
    """Those inside functions and those for type checkers too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


IMPORTS = {name: FILES.keys() & imported_modules(path) for name, path in FILES.items()}
EDGES = [(name, target) for name, targets in IMPORTS.items() for target in targets if name != "jaxtrain"]


def depth(module):
    layer = module.partition(".")[2].partition(".")[0]
    return LAYERS.index(layer) if layer in LAYERS else len(LAYERS)


def within(module, *packages):
    return any(f"{module}.".startswith(f"jaxtrain.{package}.") for package in packages)


def test_no_module_imports_a_higher_layer():
    assert ("jaxtrain.engine.trainer", "jaxtrain.storage.workspace") in EDGES
    assert [(name, target) for name, target in EDGES if depth(target) < depth(name) or target == "jaxtrain"] == []


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(FILES)


def test_no_recipe_imports_another():
    among_recipes = [edge for edge in EDGES if all(within(module, "recipes") for module in edge)]
    assert [(name, target) for name, target in among_recipes if name.split(".")[2] != target.split(".")[2]] == []


def test_only_the_list_of_families_imports_a_vos_network():
    folders = (path for path in (ROOT / "jaxtrain/recipes/vos").iterdir() if (path / "family.py").exists())
    for family in (f"recipes.vos.{folder.name}" for folder in folders):
        importers = {name for name, target in EDGES if within(target, family) and not within(name, family)}
        assert importers == {"jaxtrain.recipes.vos.families"}


def test_the_step_and_the_optimisers_touch_no_files():
    traced = ("engine.step", "engine.optim")
    assert [edge for edge in EDGES if within(edge[0], *traced) and within(edge[1], "storage", "reports")] == []
