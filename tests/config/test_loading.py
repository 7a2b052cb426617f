import json

import pytest

from jaxtrain import UsageError, load_config, make_task
from jaxtrain.config.loading import flatten, shipped_configs, with_overrides
from tests.support import ROOT


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("steps", "1_000", 1000),
        ("optimizer.lr", "1", 1.0),
        ("optimizer.groups.encoder.lr_scale", "5e-1", 0.5),
        ("test.flip", "True", True),
        ("test.scales", "1,1.3", [1.0, 1.3]),
        ("test.scales", "[0.75, 1]", [0.75, 1.0]),
        ("test.scales", "(1.3,)", [1.3]),
        ("optimizer.frozen", "['encoder.*', \"decoder.*\"]", ["encoder.*", "decoder.*"]),
        ("data.root", "2017", "2017"),
    ],
)
def test_an_override_takes_its_keys_type(key, text, value):
    assert repr(flatten(load_config("vos", {key: text}))[key]) == repr(value)


@pytest.mark.parametrize("text", ["nan", "inf", "fast", ""])
def test_a_rate_must_be_a_finite_number(text):
    with pytest.raises(UsageError, match=r"optimizer.lr must be a finite number"):
        load_config("vos", {"optimizer.lr": text})


@pytest.mark.parametrize("presets", ["", "small", "r50_deaotl,pre_dav"])
def test_configs_are_locked_json_by_name_or_by_file(presets):
    config = load_config(f"vos:{presets}")
    assert config.is_locked
    assert json.loads(json.dumps(config.to_dict())) == load_config(f"{ROOT}/configs/vos.py:{presets}").to_dict()


def test_the_order_of_presets_does_not_matter():
    assert load_config("vos:small,aotl") == load_config("vos:aotl,small")


def test_an_emptied_list_of_the_engine_keeps_its_type():
    emptied = load_config("vos", {"schedule.onecycle.momentum": ""})
    assert with_overrides(emptied, {"schedule.onecycle.momentum": "0.8,0.9"}).schedule.onecycle.momentum == [0.8, 0.9]


@pytest.mark.parametrize("recipe", shipped_configs())
def test_quick_is_every_recipes_default(recipe):
    assert load_config(f"{recipe}:quick") == load_config(recipe)


@pytest.mark.parametrize(("recipe", "metric", "higher"), [("superres", "mae", False), ("detect", "AP50", True)])
def test_a_further_split_may_decide_in_any_recipe(recipe, metric, higher):
    task = make_task(load_config(recipe, {"data.more_splits": "train", "test.metric": f"train/{metric}"}))
    assert (task.metric, task.higher_is_better) == (f"train/{metric}", higher)
