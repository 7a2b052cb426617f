"""What users' programs and commands rely on. To add to it, add to `reference/api.json`; nothing may leave that."""

import inspect
import re
import shlex
import subprocess
import sys
from operator import attrgetter

import pytest

import jaxtrain
from jaxtrain import cli
from jaxtrain.config.loading import flatten, shipped_configs
from jaxtrain.engine.loop import Run
from jaxtrain.engine.step.state import TrainState
from jaxtrain.engine.task import Request
from tests.support import ROOT, reference

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
METHODS = [f"Hook.{name}" for name in ("start", "after_step", "after_epoch", "close", "state", "restore")]
METHODS += ["Tracker.load", "Tracker.track", "Tracker.reset", "Plan.from_config", "Context.drawing_for"]
RUN = ("config", "task", "step", "epoch", "batch", "due", "scalars", "pictures", "stop_at", "state", "metrics")


def interface():
    def arguments(thing):
        given = [] if thing is jaxtrain.UsageError else inspect.signature(thing).parameters.values()
        return [x.name + "=" * (x.kind is x.KEYWORD_ONLY) for x in given]

    things = {name: getattr(jaxtrain, name) for name in jaxtrain.__all__} | {
        x.__name__: x for x in (Request, TrainState)
    }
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


def test_help_lists_every_recipe_without_importing_jax():
    script = "import sys; from jaxtrain.cli import main; main(['--help']); assert 'jax' not in sys.modules"
    shown = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert {*shipped_configs(), "--mode=export", "r50_deaotl,"} <= set(shown.split())


@pytest.mark.parametrize("recipe", shipped_configs())
def test_every_key_is_printed_with_a_meaning_of_its_own_or_of_its_group(recipe, capsys):
    assert cli.main(["--mode=config", f"--config={recipe}", "--config.seed=7"]) == 0
    shown = capsys.readouterr().out
    assert re.search(r"^seed=7 +# Decides", shown, re.MULTILINE)
    assert set(re.findall(r"^([\w.]+)=", shown, re.MULTILINE)) == set(flatten(jaxtrain.load_config(recipe)))
    explained = {"".join(x) for x in re.findall(r"^([\w.]+)=.*  # \S|^# ([\w.]+): \S", shown, re.MULTILINE)}
    for key in flatten(jaxtrain.load_config(recipe)):
        assert explained & {key.rsplit(".", depth)[0] for depth in range(key.count(".") + 1)}, key


def commands(page):
    text = "\n".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)).replace("\\\n", " ")
    for line in re.findall(r"(?:python main\.py|^jaxtrain) (--(?!help).*)", text, re.MULTILINE):
        yield shlex.split(re.sub(r"\[(--\S*)\]", r"\1", line.removesuffix("'") if line.count("'") % 2 else line), True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_resolve_and_its_links_lead_somewhere(page, monkeypatch):
    monkeypatch.chdir(ROOT / "examples" if page.stem == "extending" else ROOT)
    for arguments in commands(page):
        options, overrides = cli._parse(arguments)
        # A saved run's config is that of the page's recipe.
        recipe = page.stem if page.stem in shipped_configs() else "vos"
        assert jaxtrain.load_config(options.config or recipe, overrides).task, arguments
    for target in re.findall(r"\]\((?!https://)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
