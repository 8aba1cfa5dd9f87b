"""The page in a real browser. Playwright drives the Chromium on PATH, and downloads none."""

import os
import shutil
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pytest
from playwright.sync_api import sync_playwright
from support.made_up_study import AWKWARD, awkward_study

from tunesemble.reports.html.page import write_report

# Without these, Chromium calls home as it starts.
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("There is no chromium on PATH.")
    assert chromium, "CI must install chromium."
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET, chromium_sandbox=not is_root)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return Path(write_report(awkward_study(tmp_path_factory.mktemp("awkward"))))


@pytest.fixture
def page(browser, report):
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(report.as_uri())
    yield page
    page.close()
    assert (requests, complaints) == ([report.as_uri()], [])


@pytest.mark.parametrize(("width", "columns"), [(1280, 3), (360, 1)])
def test_it_fits_the_window(page, width, columns):
    page.set_viewport_size({"width": width, "height": 800})
    page.eval_on_selector_all("details", "all => all.forEach(details => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    boxes = "all => all.map(element => element.getBoundingClientRect().toJSON())"
    assert len({box["left"] for box in page.eval_on_selector_all("#q1 svg", boxes)}) == columns
    assert min(box["width"] for box in page.eval_on_selector_all("svg", boxes)) > 250
    cut_off = """all => all.filter(text => {
        const inner = text.getBoundingClientRect(), outer = text.closest("svg").getBoundingClientRect();
        return Math.max(outer.left - inner.left, inner.right - outer.right, inner.bottom - outer.bottom) > 1;
    }).map(text => text.textContent)"""
    assert page.eval_on_selector_all("svg text", cut_off) == []


def test_users_text_stays_text(page):
    assert page.title() == "<b>study</b>: tunesemble report"
    assert page.locator("script, img, h1 b, summary i").count() == 0
    assert page.locator("#q1 h3").first.inner_text() == "</h3><i>$\\x$ 好/#?%"
    assert set(AWKWARD) <= set(page.locator("#q6 td").all_inner_texts())
    assert any("<i>$\\x$ 好/#?%" in text for text in page.locator("#q4 svg text").all_text_contents())


def test_links_lead_somewhere(page):
    links = page.eval_on_selector_all("a.csv", "all => all.map(link => link.href)")
    assert len(links) > 20
    assert [link for link in links if not Path(url2pathname(urlsplit(link).path)).is_file()] == []

    page.get_by_role("link", name="Would more search help?").click()
    assert abs(page.locator("#q5 h2").bounding_box()["y"]) < 60
    trials = page.locator("details", has_text="Every trial")
    assert not trials.locator("table").is_visible()
    trials.get_by_text("Every trial").click()
    assert trials.locator("table").is_visible()
