"""How good is the model?"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from tunesemble.core.label_thresholds import checkpoint_score
from tunesemble.core.metrics import METRICS
from tunesemble.core.scores import Estimate
from tunesemble.core.store.records import first_baseline
from tunesemble.ensembling.export.baselines import title_of
from tunesemble.reports.html.blocks import Answer, Panel, Plot, Table, Verdict, signed, with_interval
from tunesemble.reports.html.evidence import Evidence, TaskEvidence
from tunesemble.reports.html.plots import draw_intervals
from tunesemble.reports.summary import against_baselines
from tunesemble.reports.terminal import listed, number, other_metrics, ranged, score_notes

GUIDE = (
    "The holdout is rows that no training and no choice has seen; dev is the rows used to compare trials. "
    "Each score has a 95% interval: the range in which the score on more such data is likely to lie. "
    "Beside the ensemble stand the models that you would have without it: the best single checkpoint, the "
    "first trial (no search), and linear models (no fine-tuning). It beats one clearly if the whole interval "
    "of its lead is above 0."
)
BEHIND = "behind the ensemble by"


def answer(evidence: Evidence) -> Answer:
    scores = pd.concat([score_table(task) for task in evidence.tasks], ignore_index=True)
    note = (
        "Go by the holdout. The last column compares on it; an interval that includes 0 may be luck. "
        * any(task.holdout for task in evidence.tasks)
        + "On dev, the ensemble and the best single are chosen without the rows that score them. "
        "The other dev scores are the best of several, and so a little high."
    )
    table = Table(
        "scores",
        "All scores",
        scores.dropna(axis=1, how="all"),
        note if evidence.selection else "",
        {BEHIND: signed},
        rows_shown=30,
    )
    return Answer(
        _verdict(evidence.tasks), GUIDE, [_panel(task) for task in evidence.tasks], [table], side_by_side=True
    )


def score_table(task: TaskEvidence) -> pd.DataFrame:
    def row(
        model: str, dev: float | None, holdout: Estimate | None = None, gain: Estimate | None = None
    ) -> dict[str, Any]:
        names = {"task": task.name, "metric": task.task.metric, "model": model}
        return names | {"dev": dev} | with_interval("holdout", holdout) | with_interval(BEHIND, gain)

    model = "ensemble" if task.result else "best so far"
    rows = [row(model, task.dev.score, task.holdout) | with_interval("dev", task.dev)]
    if task.result:
        for name, baseline in task.result.baselines.items():
            rows.append(row(title_of(name), baseline.dev, baseline.holdout_estimate, baseline.holdout_gain))
    elif task.dev.score is not None and (first := first_baseline(task.trials, task.task)):
        rows.append(row(title_of("first_trial"), first.scores[task.name]))
    return pd.DataFrame(rows)


def guessing_score(task: TaskEvidence) -> float:
    """On dev, of one answer for every text: the training classes' shares, or the mean label."""
    guess: np.ndarray = np.array(task.task.mean)
    if task.task.kind == "multilabel":
        guess = np.array(task.task.shares)
    elif task.task.classes:
        counts = np.array(list(task.folder.manifest["data"][task.name]["balance"]["train"].values()))
        guess = counts / counts.sum()
    guesses = np.broadcast_to(guess, (len(task.labels), *guess.shape))
    return checkpoint_score(METRICS[task.task.metric], guesses, task.labels)


def against_best_single(task: TaskEvidence) -> list[str]:
    """The page's one answer to whether an ensemble was worth it, if there is one yet."""
    single = task.result and task.result.baselines.get("best_single")
    gain = single and (single.holdout_gain or single.dev_gain)
    if not single or not gain or gain.score is None:
        return []
    if [member.name for member in task.members] == [single.checkpoint]:
        return ["The ensemble is just the best single checkpoint."]
    weight = "a clear gain" if gain.is_above(0) else "a clear loss" if gain.is_below(0) else "within luck"
    split = "the holdout" if single.holdout_gain else "dev"
    return [
        f"On {split}, the ensemble's gain over the best single checkpoint is {ranged(gain, '+')}: {weight}."
    ]


def _panel(task: TaskEvidence) -> Panel:
    holdout = task.holdout if task.holdout and task.holdout.score is not None else None
    split, size = ("holdout", holdout.rows) if holdout else ("dev", len(task.examples))
    rows = score_table(task).dropna(subset=split).filter(regex=f"^model|^{split}")
    rows = rows.rename(columns=lambda column: column.replace(split, "score"))
    plot = Plot("scores", f"On {size:,} {split} rows", rows, partial(draw_intervals, label=task.task.metric))
    meaning = METRICS[task.task.metric].meaning or f"The metric is {task.task.metric}"
    sentences = [*against_best_single(task), f"{meaning}."]
    if task.dev.score is not None:
        sentences.append(f"Guessing without reading would score {number(guessing_score(task))} on dev.")
    if holdout and holdout.others:
        sentences.append(f"Also on the holdout: {other_metrics(holdout)}.")
    sentences += [note[0].upper() + note[1:] for note in score_notes(task.dev_not_measured, task.holdout)]
    return Panel(task.name, " ".join(sentences), [plot])


def _beats_guessing(task: TaskEvidence) -> bool:
    return (task.dev.is_above if task.sign > 0 else task.dev.is_below)(guessing_score(task))


def _verdict(tasks: list[TaskEvidence]) -> Verdict:
    sentences = []
    holdout = {t.name: t.holdout.score for t in tasks if t.holdout}
    dev = {t.name: t.dev.score for t in tasks if not t.holdout}
    for scores, where in ((holdout, "On unseen rows"), (dev, "On dev, which overestimates,")):
        if measured := [f"{number(score)} on {name}" for name, score in scores.items() if score is not None]:
            sentences.append(f"{where} it scores {listed(measured)}.")
    if unmeasured := [name for name, score in (holdout | dev).items() if score is None]:
        sentences.append(f"On {listed(unmeasured)} the score is not measured: the rows cannot support one.")
    results = {t.name: t.result for t in tasks if t.result}
    sentences += against_baselines(results)
    gains = [b.holdout_gain for result in results.values() for b in result.baselines.values()]
    worse = any(gain and gain.is_below(0) for gain in gains)
    if weak := [t.name for t in tasks if t.dev.score is not None and not _beats_guessing(t)]:
        sentences.append(f"On {listed(weak)} it is not clearly better than guessing.")
    return Verdict(
        " ".join(sentences), "caution" if weak or worse or unmeasured else "neutral" if dev else "good"
    )
