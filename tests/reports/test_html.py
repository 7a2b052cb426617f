"""`report.html`, as a browser shows it."""

import json
import shutil
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import jaxtrain
from jaxtrain.cli import main
from jaxtrain.engine.hooks import page as hook
from tests import toy
from tests.support import read_rows

MARKUP = "<img src=x onerror=document.title='ran'><b>&amp; $x$"
OFFLINE = ["--disable-background-networking", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]


def with_cases(task, config):
    def evaluate(variables):
        cases = [{"video": f"{MARKUP} {number}", "error": float(number), "other": np.nan} for number in range(30)]
        cases.append({"video": "unscored", "error": np.nan, "other": 0.0})
        return replace(toy.evaluate(variables), cases=cases, pictures={MARKUP: np.zeros((90, 2000, 3), np.uint8)})

    return replace(task, evaluator=lambda: evaluate)


@contextmanager
def shown(file, tmp_path):
    """Opens a copy of a page on a phone's screen, and checks what holds for every page."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    alone, requests, errors = shutil.copy(file, tmp_path / "alone.html"), [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=OFFLINE).new_page()
        page.set_viewport_size({"width": 360, "height": 740})
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.goto(alone.as_uri())
        yield page
        assert errors == []
        assert [url for url in requests if not url.startswith("data:")] == [alone.as_uri()]
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.locator("b").count() == 0


def table(page, name):
    return [row.locator("td").all_inner_texts() for row in page.locator(f"#{name} tr").all()[1:]]


def with_a_case_that_gets_worse(task, config):
    def evaluate(variables):
        result = toy.evaluate(variables)
        error = result.scores["error"]
        cases = [{"video": f"={MARKUP}", "error": 1 / error}, {"video": "good", "error": error}]
        timelines = {MARKUP: {f"_{MARKUP}": ([1, 2, 3], [0.9, 0.8, 0.1])}}
        return replace(result, cases=cases, baseline_method=MARKUP, timelines=timelines)

    return replace(task, evaluator=lambda: evaluate)


def test_a_run_from_trained_weights_shows_its_gain_case_by_case(tmp_path):
    jaxtrain.train(toy.config(stop_at=3), tmp_path / "first")
    before = jaxtrain.evaluate(tmp_path / "first").scores["error"]
    for stop_at in (7, 0):
        config = toy.config(stop_at=stop_at, extend=[f"{__file__}:with_a_case_that_gets_worse"])
        jaxtrain.train(config, tmp_path / "tuned", tmp_path / "first")
    rows = read_rows(tmp_path / "tuned")
    assert [row for row in rows if row["step"] == 0] == [{"step": 0, "eval/error": pytest.approx(before)}]
    after = rows[-1]["eval/error"]

    with shown(tmp_path / "tuned/report.html", tmp_path) as page:
        scores = page.locator("#score dd").all_inner_texts()[:3]
        assert list(map(float, scores)) == pytest.approx([after, before, after - before], rel=1e-2)
        worse, better = table(page, "gains")
        assert (worse[0], better[0]) == (f"={MARKUP}", "good")
        assert list(map(float, worse[1:3])) == pytest.approx([1 / before, 1 / after], rel=1e-3)
        assert page.locator("#gains .worse").all_inner_texts() == [worse[3]]
        assert f"The baseline is {MARKUP}." in page.inner_text("body")
        assert page.inner_text("#marks") == "A, at step 10: The phase becomes late."
        assert {"train/entry", MARKUP} <= set(page.locator("figcaption").all_inner_texts())


def test_a_comparison_shows_scores_best_first_and_only_the_settings_that_differ(tmp_path):
    runs = tmp_path / "runs"
    jaxtrain.train(toy.config(optimizer__lr=0.001), runs / "a")
    jaxtrain.train(toy.config(follows=MARKUP), runs / "nested" / MARKUP)
    (runs / "broken").mkdir()
    (runs / "broken/config.json").write_text("{")
    with (runs / "a/metrics.jsonl").open("a") as file:
        file.write('{"step": 2')
    assert main(["--mode=compare", f"--input={runs}", f"--output={tmp_path}/runs.html"]) == 0

    with shown(tmp_path / "runs.html", tmp_path) as page:
        assert [row[1] for row in table(page, "scores")] == [f"nested/{MARKUP}", "a"]
        latest = json.loads((runs / "a/summary.json").read_text())["value"]
        assert float(table(page, "scores")[1][4]) == pytest.approx(latest, rel=1e-3)
        assert table(page, "settings") == [["follows", MARKUP, ""], ["optimizer.lr", "0.1", "0.001"]]
        assert page.locator("figcaption").all_inner_texts()[:2] == ["error", "Loss"]
        assert "broken" in page.inner_text(".caution")
    assert main(["--mode=compare", f"--input={runs}/broken", f"--output={tmp_path}/other.html"]) == 2


def test_it_is_whole_offline_and_narrow_and_shows_markup_as_text(tmp_path):
    run = tmp_path / MARKUP
    jaxtrain.train(toy.config(eval_every=4, extend=[f"{__file__}:with_cases"]), run)
    summary = json.loads((run / "summary.json").read_text())

    with shown(run / "report.html", tmp_path) as page:
        page.click("summary")
        assert page.title() == page.inner_text("h1") == str(run)
        scores = page.locator("#score dd").all_inner_texts()[:2]
        assert list(map(float, scores)) == pytest.approx([summary["value"], summary["baseline"]], rel=1e-3)
        worst = page.locator("#worst td:first-child").all_inner_texts()
        assert worst == [f"{MARKUP} {number}" for number in range(29, 19, -1)]
        steps = {text.split()[0] for text in page.locator("#checkpoints td:first-child").all_inner_texts()}
        assert steps == {path.name for path in (run / "checkpoints").iterdir()}
        captions = page.locator("figcaption").all_inner_texts()
        assert {"error", "Loss", "Learning rate", "Step 4", "Step 20"} <= set(captions)


def test_it_is_refreshed_during_training_and_reaches_the_mirror(tmp_path, monkeypatch):
    monkeypatch.setattr(hook, "_FIRST_AFTER_S", 0)
    seen = []

    class Look(jaxtrain.Hook):
        def after_step(self, run):
            seen.append(run.folder.page.exists() and run.folder.page.read_text())

    jaxtrain.train(toy.config(stop_at=9, checkpoint__mirror=str(tmp_path / "b")), tmp_path / "a", hooks=[Look()])
    assert "Training, at step 4 of 20" in seen[4]
    assert "Stopped, at step 9 of 20" in (tmp_path / "b/report.html").read_text()
