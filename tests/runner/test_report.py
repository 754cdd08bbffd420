"""The pages of one fit, of one prior and of all groups, in a real browser."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from simulated import FAMILIES, patients

import jgprior as jg

pytestmark = pytest.mark.long


@pytest.fixture
def browser():
    if not (path := shutil.which("chromium")):
        (pytest.fail if os.environ.get("JGPRIOR_REQUIRE_TOOLS") else pytest.skip)("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


def read(browser, path):
    """The page's text, after checking at each width that nothing sticks out, is fetched or is too small to read."""
    for width in (1280, 375):
        page, requests = browser.new_page(viewport={"width": width, "height": 800}), []
        page.on("request", lambda request, requests=requests: requests.append(request.url))
        page.goto(Path(path).absolute().as_uri())
        assert len(requests) == 1
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        heights = page.eval_on_selector_all("svg text", "all => all.map(each => each.getBoundingClientRect().height)")
        assert all(height >= 9 for height in heights)
    return page.inner_text("body")


@pytest.mark.optimised
def test_a_prior_and_a_fit_under_it(cli, browser):
    family = FAMILIES["poisson"]
    x, y, _ = family.groups(np.random.default_rng(0), 6, 80)
    frame = x.assign(falls=y).rename(columns={"age": "age <script>alert(1)</script> " + "long_" * 12})
    frame[80:].to_csv("old.csv", index=False)
    frame[:80].to_csv("new.csv", index=False)
    cli("learn-prior", "old.csv", "--target=falls", "--group=site", "--out=p.npz", *family.flags)
    assert "worth" in read(browser, "p.npz.run/report.html")
    cli("fit", "new.csv", "--target=falls", "--prior=p.npz", "--out=out", "--exposure=extra")
    text = read(browser, "out/report.html")
    assert all(part in text[:900] for part in ("falls", "80 rows", "learned from 5 groups", "average"))
    assert all(part in text for part in ("city[Oslo]", "<script>", "λ", "observed frequency"))
    assert re.search(r"better by [\d.]+ ± [\d.]+", text)


@pytest.mark.optimised
def test_the_quickstart_shows_what_a_prior_is_for(cli, browser):
    cli("run", "quickstart")
    text = read(browser, "runs/quickstart/report.html")
    parts = "Some old groups", "What was learned", "Before any of its rows", "After 5 of its rows", "linear mixed model"
    assert sorted(parts, key=text.index) == list(parts) and "test_loss" not in text
    losses = jg.load_run("runs/quickstart").results.iloc[0]
    assert losses.test_loss < losses.test_linear_loss < losses.test_complete_pooling_loss


def test_a_certified_classifier(cli, browser):
    x, y = patients(0, 200)
    x.assign(y=y).to_csv("t.csv", index=False)
    cli("fit", "t.csv", "--target=y", "--out=out", "--certify", "certify.method=hold_out")
    assert "for the fixed predictor" in read(browser, "out/report.html")


@pytest.mark.parametrize(("name", "count"), [("weibull", 15), ("ordinal", 15), ("normal", 10_000)])
def test_all_groups(cli, browser, name, count):
    rng, family = np.random.default_rng(0), FAMILIES[name]
    site = np.arange(count).repeat(3 if count > 100 else 20)
    x, y, _ = family.table(rng, len(site), rng.normal(size=count)[site])
    x.assign(outcome=y, site=site).to_csv("t.csv", index=False)
    cli("fit", "t.csv", "--target=outcome", "--by=site", "--varying=", "--prior=ml", "--out=out", *family.flags)
    text = read(browser, "out/report.html")
    assert all(
        part in text for part in (f"{count:,} groups of site", "city[Oslo]", "rank", "curves", "Residual checks")
    )
    assert Path("out/report.html").stat().st_size < 500_000
