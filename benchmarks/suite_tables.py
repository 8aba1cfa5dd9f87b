"""The results of suite.py as Markdown tables."""

from collections.abc import Iterator
from statistics import fmean

PEER_NAMES = {"setfit": "SetFit", "autogluon": "AutoGluon MultiModal"}
Row = dict[str, str]


def score(value: float | None, sign: str = "") -> str:
    return "" if value is None else f"{value:{sign}.3f}".replace("0.", ".", 1)


def timed(result: dict | None) -> str:
    return f"{score(result['test']) or 'unscored'} in {result['seconds']:.0f} s" if result else ""


def baseline_scores(results: dict) -> dict[str, float]:
    return {name: result["test"] for name, result in results.get("baselines", {}).items()}


def baseline_rows(sets: dict) -> Iterator[Row]:
    for name, results in sets.items():
        if scores := baseline_scores(results):
            yield {
                "Set": name,
                "Metric": results["metric"],
                "TF-IDF": score(scores.get("tfidf")),
                "Frozen embeddings": score(scores.get("embeddings")),
            }


def product_rows(sets: dict, setting: str) -> Iterator[Row]:
    gains = []
    for name, results in sets.items():
        if not (run := results.get("product", {}).get(setting)):
            continue
        baseline = max(baseline_scores(results).values(), default=None)
        gain = None if baseline is None else run["test"] - baseline
        gains.append(gain)
        yield {
            "Set": name,
            "First model": timed(run.get("first_model")),
            "Export": timed(run),
            "Better logistic regression": score(baseline),
            "Gain": score(gain, "+"),
            "Calibration error": score(run["calibration_error"]),
            "Holdout": score(run["holdout"]),
            "Refit": timed(run.get("refit")),
            "Trials": str(run["trials"]),
            "Members": ", ".join(f"{n} {encoder.split('/')[-1]}" for encoder, n in run["members"].items()),
        }
    if len(gains) > 1 and None not in gains:
        yield {"Set": "Mean", "Gain": score(fmean(gains), "+")}


def peer_rows(sets: dict, peer: str) -> Iterator[Row]:
    for name, results in sets.items():
        if theirs := results.get(peer, {}).get(peer):
            row = {"Set": name, PEER_NAMES[peer]: timed(theirs)}
            ours = results.get("quarter", {}).get(peer)
            if ours and ours["peer"] == theirs:  # Otherwise the peer has been measured again since.
                row |= {
                    "tunesemble": timed(ours),
                    "Share of their time": f"{ours['seconds'] / theirs['seconds']:.0%}",
                    "Reached their score": "yes" if ours["reached"] else "no",
                }
            yield row


def markdown(rows: list[Row]) -> str:
    """Columns that are empty in every row are left out."""
    columns = [key for key in {key: None for row in rows for key in row} if any(row.get(key) for row in rows)]
    lines = [f"| {' | '.join(row.get(column, '') for column in columns)} |" for row in rows]
    return "\n".join([f"| {' | '.join(columns)} |", "|" + "---|" * len(columns), *lines])


def tables(sets: dict) -> str:
    settings = dict.fromkeys(setting for results in sets.values() for setting in results.get("product", {}))
    sections = {
        "Logistic regression": list(baseline_rows(sets)),
        **{f"tunesemble with {setting}": list(product_rows(sets, setting)) for setting in settings},
        **{f"Beside {name}": list(peer_rows(sets, peer)) for peer, name in PEER_NAMES.items()},
    }
    return "\n\n".join(f"### {title}\n\n{markdown(rows)}" for title, rows in sections.items() if rows)
