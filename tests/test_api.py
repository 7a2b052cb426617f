"""What users' programs and commands rely on. To add to it, add to `reference/api.json`; nothing may leave that."""

import ast
import doctest
import inspect
import re
import shlex
import subprocess
import sys
from importlib import import_module
from operator import attrgetter

import pytest

import jaxtrain
from jaxtrain import cli
from jaxtrain.config.loading import flatten, shipped_configs
from jaxtrain.engine.loop import Run
from jaxtrain.patterns import matches
from tests.support import ROOT, reference

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
METHODS = [
    f"Hook.{name}" for name in ("start", "after_step", "after_epoch", "after_report", "close", "state", "restore")
]
METHODS += ["Tracker.load", "Tracker.track", "Tracker.reset", "Plan.from_config", "Context.drawing_for"]
RUN = ("config", "task", "step", "epoch", "batch", "due", "scalars", "pictures", "stop_at", "state", "metrics")


def interface():
    def arguments(thing):
        is_alias = not (
            inspect.isfunction(thing) or inspect.ismethod(thing) or type(thing) in (type, type(jaxtrain.Source))
        )
        if is_alias or (isinstance(thing, type) and issubclass(thing, (Exception, str))):
            return []
        return [x.name + "=" * (x.kind is x.KEYWORD_ONLY) for x in inspect.signature(thing).parameters.values()]

    things = {name: getattr(jaxtrain, name) for name in jaxtrain.__all__}
    things |= {name: attrgetter(name)(jaxtrain) for name in METHODS}
    assert {*RUN} <= {*dir(Run), *Run.__annotations__}

    engine = flatten(jaxtrain.base_config())
    own = {name: flatten(jaxtrain.load_config(name)).keys() - engine.keys() for name in shipped_configs()}
    return {
        "flags": " ".join(sorted(cli._define_flags())),
        "names": {name: " ".join(arguments(thing)) for name, thing in things.items()},
        "keys": {name: " ".join(sorted(keys)) for name, keys in {"engine": engine, **own}.items()},
    }


def test_the_names_arguments_flags_and_keys_are_pinned():
    assert interface() == reference("api.json")


def test_type_checkers_see_the_names_that_are_exported():
    tree = ast.parse((ROOT / "jaxtrain/__init__.py").read_text())
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and "jaxtrain" in node.module)
    static = {alias.name: getattr(import_module(node.module), alias.name) for node in imports for alias in node.names}
    assert static == {name: getattr(jaxtrain, name) for name in jaxtrain.__all__}


@pytest.mark.slow
def test_mypy_rejects_a_misspelt_name_and_a_wrong_argument(tmp_path):
    (script := tmp_path / "mine.py").write_text("import jaxtrain\njaxtrain.trian(1)\njaxtrain.load_config(1)\n")
    shown = subprocess.run([sys.executable, "-m", "mypy", script], cwd=ROOT, capture_output=True, text=True).stdout
    assert re.findall(r"mine\.py:(\d): error.*\[(.*)\]", shown) == [("2", "attr-defined"), ("3", "arg-type")]


@pytest.mark.parametrize("name", jaxtrain.__all__)
def test_an_exported_name_is_documented_and_its_example_runs(name, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert f"`{name}" in (ROOT / "docs/api.md").read_text()
    if getattr(thing := getattr(jaxtrain, name), "__module__", "").startswith("jaxtrain"):
        assert not thing.__doc__.startswith(f"{name}(")  # Python writes such a docstring where there is none.
        for example in doctest.DocTestFinder(recurse=False).find(thing):
            assert not doctest.DocTestRunner().run(example).failed


def test_help_lists_every_recipe_without_importing_jax():
    script = "import sys; from jaxtrain.cli import main; main(['--help']); assert 'jax' not in sys.modules"
    shown = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert {*shipped_configs(), "--mode=export", "r50_deaotl,"} <= set(shown.split())


def is_a_sentence(meaning):
    """One that stands alone: it does not go on from the comment above, or lean on it."""
    leans = re.search(r"^(Or|And|Of|As|So|Like|Likewise)\b|\b(like this|likewise|the next|as above)\b", meaning)
    return bool(re.fullmatch(r"[A-Z`].* .* .*[.]", meaning)) and not leans


def test_a_fragment_is_no_meaning():
    assert not any(map(is_a_sentence, ["", "like this.", "Of sgd,", "Likewise.", "Or bf16 or fp16."]))


@pytest.mark.parametrize("recipe", shipped_configs())
def test_every_key_is_printed_with_a_sentence_of_its_own(recipe, capsys):
    assert cli.main(["--mode=config", f"--config={recipe}", "--config.seed=7"]) == 0
    shown = capsys.readouterr().out
    assert re.search(r"^seed=7 +# ", shown, re.MULTILINE)
    meanings = dict(re.findall(r"^([\w.]+)=.*?(?:  # (.*))?$", shown, re.MULTILINE))
    assert meanings.keys() == flatten(jaxtrain.load_config(recipe)).keys()
    named_by_the_user = ("optimizer.groups.*", "*.overrides.*")
    assert {key: x for key, x in meanings.items() if not (is_a_sentence(x) or matches(key, named_by_the_user))} == {}


def commands(page):
    """Returns the arguments of the commands in shell blocks and inline code. `recipe:presets` alone counts as one."""
    text = page.read_text()
    blocks = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    inline = re.findall(r"`([^`]+)`", without_code_blocks(text))
    shell = "\n".join([*blocks, *inline]).replace("\\\n", " ")
    lines = re.findall(r"(?:python main\.py|^jaxtrain) (--(?!help).*)", shell, re.MULTILINE)
    lines += [f"--config={code}" for code in inline if re.fullmatch(rf"({'|'.join(shipped_configs())}):[\w,]+", code)]
    lines = [line.removesuffix("'") if line.count("'") % 2 else line for line in lines]  # The end of `--command='...'`.
    return [shlex.split(re.sub(r"\[(--\S*)\]", r"\1", line), comments=True) for line in lines]


def without_code_blocks(text):
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def links(page):
    """Yields the file and the anchor of each link within the repository."""
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", without_code_blocks(page.read_text())):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """Returns the anchors that GitHub gives to the headings."""
    headings = re.findall(r"^#+ (.*)", without_code_blocks(page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_a_pages_commands_resolve_and_its_links_lead_somewhere(page, monkeypatch):
    monkeypatch.chdir(ROOT / "examples" if page.stem == "extending" else ROOT)
    for arguments in commands(page):
        options, overrides = cli._parse(arguments)
        # A saved run's config is that of the page's recipe.
        recipe = page.stem if page.stem in shipped_configs() else "vos"
        assert jaxtrain.load_config(options.config or recipe, overrides).task, arguments
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), f"{target}#{anchor}"


def test_the_checks_of_pages_find_commands_links_and_anchors(tmp_path):
    (page := tmp_path.resolve() / "page.md").write_text(
        "# J&F of `vos`\n"
        "```sh\n# No heading\nsrun python main.py --config=vos \\\n  [--noema]  # A comment\n```\n"
        "Run `jaxtrain --workdir=RUN` or `gan:small`. See [this](#jf-of-vos) and [that](other.md).\n"
    )
    assert commands(page) == [["--config=vos", "--noema"], ["--workdir=RUN"], ["--config=gan:small"]]
    assert list(links(page)) == [(page, "jf-of-vos"), (page.with_name("other.md"), "")]
    assert anchors(page) == {"jf-of-vos"}


def test_the_readme_lists_the_pages_of_all_guides_and_recipes():
    recipes = (ROOT / f"docs/recipes/{name}.md" for name in shipped_configs())
    assert {*(ROOT / "docs").glob("*.md"), *recipes} <= {target for target, _ in links(ROOT / "README.md")}
