"""What became of a task's rows, in sentences for every command that reads them."""

from collections.abc import Iterator
from typing import Any

from tunesemble.reports.terminal import dropped_rows


def row_notes(facts: dict[str, Any]) -> Iterator[str]:
    """`facts` are those of `describe_rows`."""
    if facts["skipped"]:
        marks = ", ".join(f"{count} marked {mark!r}" for mark, count in facts["skipped_marks"].items())
        places = "; ".join(
            f"in the {split} file: line {', '.join(map(str, lines))}"
            for split, lines in facts["skipped_lines"].items()
        )
        shown = sum(map(len, facts["skipped_lines"].values()))
        yield (
            f"{facts['skipped']} rows were skipped for want of a label or text"
            + (f" ({marks}; see the task's `missing`)" if marks else "")
            + f", {places}{', ...' if shown < facts['skipped'] else ''}"
        )
    if empty := sum(facts.get("empty_sets", {}).values()):
        yield (
            f"{empty} rows of train and dev are taken to have none of the labels. If blank cells were never "
            'labelled, set `missing: [""]`'
        )
    yield from split_notes(facts)
    if weights := facts.get("weights"):
        yield (
            f"the weighted train rows are worth {weights['effective_rows']:,} equal ones; the heaviest "
            f"counts {weights['most']:.3g} times the mean. Scores are not weighted"
        )
    yield from map(dropped_rows, facts["dropped"])
    if facts["unknown_classes"]:
        yield f"{facts['unknown_classes']} holdout rows have a class that train lacks, and count as wrong"
    for split, why in facts["not_measured"].items():
        yield (
            f"the {split} score will be reported as not measured: {why}. "
            f"Add such rows, give {split} a larger share or file, or choose another metric"
        )
    if near := [
        f"{n} of {facts['rows'][split]} in {split}" for split, n in facts["near_copies"].items() if n
    ]:
        yield f"near copies of a training row: {', '.join(near)}"


def split_notes(facts: dict[str, Any]) -> Iterator[str]:
    if seen := facts.get("seen"):
        yield (
            f"{seen} of the {facts['rows']['train']} rows in train were seen by an earlier model; "
            "dev and the holdout have no such row"
        )
    if periods := facts.get("periods"):
        spans = (f"{split} from {first} to {last}" for split, (first, last) in periods.items())
        yield f"split by time: {'; '.join(spans)}"
    if facts.get("undated"):
        yield f"{facts['undated']} rows have no time, and stay in train"
