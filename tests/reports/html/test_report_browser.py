"""The page in a real browser. Playwright drives the Chromium on PATH, and downloads none."""

import shutil
from pathlib import Path

import pytest
from support.browser import chromium
from support.made_up_study import AWKWARD, awkward_study

from tunesemble.reports.html.page import write_report


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Alone in a folder, as when it is sent to someone."""
    page = write_report(awkward_study(tmp_path_factory.mktemp("awkward")))
    return Path(shutil.copy(page, tmp_path_factory.mktemp("sent")))


@pytest.fixture
def page(browser, report):
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(report.as_uri())
    yield page
    page.close()
    assert (requests, complaints) == ([report.as_uri()], [])


@pytest.mark.parametrize(("width", "columns"), [(1280, 3), (390, 1)])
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
    overflowing = (
        "all => all.filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.innerText.slice(0, 80))"
    )
    assert page.eval_on_selector_all(".scroll, td", overflowing) == []


def test_users_text_stays_text(page):
    assert page.title() == "<b>study</b>: tunesemble report"
    assert page.locator("script, img, h1 b, summary i").count() == 0
    assert page.locator("#q1 h3").first.inner_text() == "</h3><i>$\\x$ 好/#?%"
    assert set(AWKWARD) <= set(page.locator("#q6 td").all_inner_texts())
    assert any("<i>$\\x$ 好/#?%" in text for text in page.locator("#q4 svg text").all_text_contents())


def test_links_lead_somewhere(page):
    assert page.locator("a:not([href^='#'], [href^='data:'])").count() == 0
    with page.expect_download() as download:
        page.locator("figure", has_text="All scores").get_by_role("link").click()
    assert download.value.suggested_filename == "scores.csv"
    assert Path(download.value.path()).read_text("utf-8-sig").startswith('"task","metric","model","dev"')

    page.get_by_role("link", name="Would more search help?").click()
    assert abs(page.locator("#q5 h2").bounding_box()["y"]) < 60
    trials = page.locator("details", has_text="Every trial")
    assert not trials.locator("table").is_visible()
    trials.get_by_text("Every trial").click()
    assert trials.locator("table").is_visible()
