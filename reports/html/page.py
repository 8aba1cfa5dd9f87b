"""report.html: six questions about a study, answered from its folder, with every table also as CSV."""

from base64 import b64encode
from collections import Counter
from datetime import UTC, datetime
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup, escape

from tunesemble.core.store import lease
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.ownership import rewriting
from tunesemble.core.store.storage import file_name
from tunesemble.reports.html import (
    answer_contents,
    answer_errors,
    answer_quality,
    answer_search,
    answer_settings,
    answer_trust,
)
from tunesemble.reports.html.blocks import Answer, Block, Confusion, Plot, Table, Verdict
from tunesemble.reports.html.evidence import Evidence
from tunesemble.reports.html.plots import as_svg
from tunesemble.reports.spreadsheet import as_csv
from tunesemble.reports.terminal import counted, duration

PAGE, TABLES = "report.html", "report"
MOST_TASKS_OPEN = 4
MOST_TASKS_PLOTTED = 12  # drawing takes nearly all of the time
MOST_ROWS_EMBEDDED = 1000

QUESTIONS = {
    "How good is the model?": answer_quality.answer,
    "Can I trust that?": answer_trust.answer,
    "What is in it?": answer_contents.answer,
    "Which settings mattered?": answer_settings.answer,
    "Would more search help?": answer_search.answer,
    "Where is it wrong?": answer_errors.answer,
}


def write_report(folder: StudyFolder) -> str:
    """Writes the page and its tables, and returns the page's location."""
    page, tables = render(folder)
    with rewriting(folder.storage, TABLES) as draft:
        for name, block in tables.items():
            (draft / name).write_bytes(as_csv(block.data))
    folder.storage.write(PAGE, page)
    return folder.storage.url(PAGE)


def render(folder: StudyFolder, with_rows: bool = True) -> tuple[bytes, dict[str, Block]]:
    """The page, and its tables by file name. Without rows it has no example's text or id, and so no CSV."""
    evidence = Evidence(folder)
    answers = (
        {q: answer(evidence) for q, answer in QUESTIONS.items()} if evidence.tasks else _too_soon(evidence)
    )
    tables: dict[str, Block] = {}

    def save(block: Block, task: str = "") -> str:
        """Only a task's place is sure to make a short and distinct name."""
        name = file_name(f"{folder.place(task) + 1}-{task[:20]}-{block.name}" if task else block.name)
        tables[f"{name}.csv"] = block
        return f"{name}.csv"

    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"svg": lambda plot: Markup(as_svg(plot)), "prose": _with_code, "csv": _embedded}
    environment.tests |= {
        "plot": lambda block: isinstance(block, Plot),
        "confusion": lambda block: isinstance(block, Confusion),
    }
    page = environment.from_string(_asset("page.html")).render(
        style=Markup(_asset("page.css")),
        name=folder.study.name,
        facts=_facts(evidence),
        notices=evidence.notices(),
        answers=answers,
        save=save,
        with_rows=with_rows,
        most_open=MOST_TASKS_OPEN,
        most_plotted=MOST_TASKS_PLOTTED,
    )
    return page.encode(errors="replace"), tables


def _embedded(block: Block) -> tuple[str, int]:
    """A link that holds the CSV, and its number of rows. The page carries no text that it does not show."""
    rows = block.data.head(
        block.rows_shown if isinstance(block, Table) and block.quotes_rows else MOST_ROWS_EMBEDDED
    )
    return f"data:text/csv;base64,{b64encode(as_csv(rows)).decode()}", len(rows)


def _too_soon(evidence: Evidence) -> dict[str, Answer]:
    blocks = answer_search.trial_tables(evidence.trials) + answer_trust.data_tables(
        evidence.folder.manifest["data"]
    )
    verdict = Verdict("There is no model yet: no trial has reached a checkpoint.", "caution")
    return {next(iter(QUESTIONS)): Answer(verdict, blocks=blocks)}


def _facts(evidence: Evidence) -> list[str]:
    trials = [trial for trial in evidence.trials if not trial.is_baseline]
    states = ", ".join(
        f"{count:,} {state}" for state, count in sorted(Counter(t.state for t in trials).items())
    )
    seconds = lease.seconds_spent(evidence.folder.storage)
    return [
        counted(len(evidence.folder.tasks), "task"),
        counted(len(trials), "trial") + (f" ({states})" if states else ""),
        *([f"ran for {duration(seconds)}"] if seconds else []),
        f"holdout opened {counted(len(evidence.openings), 'time')}",
        f"written {datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    ]


def _with_code(text: str) -> Markup:
    parts = (
        Markup("<code>{}</code>").format(p) if i % 2 else escape(p) for i, p in enumerate(text.split("`"))
    )
    return Markup().join(parts)


def _asset(name: str) -> str:
    return files("tunesemble.reports.html").joinpath(name).read_text(encoding="utf-8")
