"""`report.html`, as a browser shows it."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import jaxtrain
from jaxtrain.engine.hooks import page as hook
from tests import toy

MARKUP = "<img src=x onerror=document.title='ran'><b>&amp; $x$"
OFFLINE = ["--disable-background-networking", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]


def with_cases(task, config):
    def evaluate(variables):
        cases = [{"video": f"{MARKUP} {number}", "error": float(number), "other": np.nan} for number in range(30)]
        cases.append({"video": "unscored", "error": np.nan, "other": 0.0})
        return replace(toy.evaluate(variables), cases=cases, pictures={MARKUP: np.zeros((90, 2000, 3), np.uint8)})

    return replace(task, evaluator=lambda: evaluate)


def test_it_is_whole_offline_and_narrow_and_shows_markup_as_text(tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    run = tmp_path / MARKUP
    jaxtrain.train(toy.config(eval_every=4, extend=[f"{__file__}:with_cases"]), run)
    summary, requests, errors = json.loads((run / "summary.json").read_text()), [], []
    alone = shutil.copy(run / "report.html", tmp_path / "alone.html")

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=OFFLINE).new_page()
        page.set_viewport_size({"width": 360, "height": 740})
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.goto(alone.as_uri())
        page.click("summary")

        assert errors == []
        assert [url for url in requests if not url.startswith("data:")] == [alone.as_uri()]
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.title() == page.inner_text("h1") == str(run)
        assert page.locator("b").count() == 0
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
