"""Would more search help?"""

import pandas as pd

from tunesemble.core.store.records import Trial
from tunesemble.reports.html.blocks import (
    Answer,
    Block,
    Panel,
    Plot,
    Table,
    Verdict,
    percent,
)
from tunesemble.reports.html.evidence import Evidence, TaskEvidence
from tunesemble.reports.html.plots import draw_curves, draw_progress
from tunesemble.reports.status import best_scores
from tunesemble.reports.terminal import counted, duration, listed, number, settings

FEWEST_TRIALS = 10
MANY_FAILURES = 0.2
GUIDE = (
    "A trial trains one recipe. One that falls behind is pruned, which means stopped early to save time. "
    "A gain counts here if it is larger than the noise of a dev score, about one standard error."
)


def answer(evidence: Evidence) -> Answer:
    panels = [_panel(task, evidence.trials) for task in evidence.tasks]
    return Answer(_verdict(evidence), GUIDE, panels, trial_tables(evidence.trials))


def progress_table(task: TaskEvidence, trials: list[Trial]) -> pd.DataFrame:
    """Time is that spent training, so pauses between runs and the number of machines play no part."""
    bests, rows, seconds = {best.name: trial.state for trial, best in task.bests}, [], 0.0
    for checkpoint in sorted((c for trial in trials for c in trial.checkpoints), key=lambda c: c.created):
        seconds += checkpoint.train_seconds
        if state := bests.get(checkpoint.name):
            rows.append((checkpoint.trial, state, seconds / 60, checkpoint.scores[task.name]))
    table = pd.DataFrame(rows, columns=["trial", "state", "training minutes", "dev"])
    return table.assign(**{"best so far": task.sign * (task.sign * table["dev"]).cummax()})


def curve_table(task: TaskEvidence) -> pd.DataFrame:
    leading = _leading_trial(task)
    rows = [
        (trial.number, trial.state, trial is leading, checkpoint.progress, checkpoint.scores[task.name])
        for trial in task.trials
        for checkpoint in trial.checkpoints
    ]
    return pd.DataFrame(rows, columns=["trial", "state", "best", "progress", "dev"])


def trial_tables(trials: list[Trial]) -> list[Block]:
    history = pd.DataFrame(
        {
            "trial": trial.number,
            "state": trial.state,
            "trained": trial.progress,
            "training": sum(checkpoint.train_seconds for checkpoint in trial.checkpoints),
            **{f"dev: {task}": score for task, score in best_scores(trial).items()},
            "settings": settings(trial.proposal.chosen),
        }
        for trial in trials
    )
    if trials:
        history["settings"] = history.pop("settings")
    failed = pd.DataFrame(
        [(t.outcome.reason, t.number) for t in trials if t.outcome and t.state == "failed"],
        columns=["reason", "trial"],
    )
    failures = failed.groupby("reason", as_index=False)["trial"].agg(trials="size", first="min")
    formats = {"trained": percent, "training": duration}
    return [
        Table("failures", "Why trials failed", failures.sort_values("trials", ascending=False)),
        Table("trials", "Every trial", history, formats=formats, rows_shown=50, layout="folded"),
    ]


def _leading_trial(task: TaskEvidence) -> Trial:
    return max(task.bests, key=lambda pair: task.sign * pair[1].scores[task.name])[0]


def _late_gain(task: TaskEvidence) -> float | None:
    """What the second half of the task's trials added to the best score; None if they are too few."""
    signed_scores = [task.sign * best.scores[task.name] for _, best in task.bests]
    return (
        max(signed_scores) - max(signed_scores[: len(signed_scores) // 2])
        if len(signed_scores) >= FEWEST_TRIALS
        else None
    )


def _was_still_learning(task: TaskEvidence) -> bool:
    trial = _leading_trial(task)
    *earlier, last = (task.sign * checkpoint.scores[task.name] for checkpoint in trial.checkpoints)
    return trial.state == "complete" and bool(earlier) and last - max(earlier) > task.noise


def _panel(task: TaskEvidence, trials: list[Trial]) -> Panel:
    verdict = f"The best checkpoint is from trial {_leading_trial(task).number}."
    if task.dev.score is None:
        verdict += " Dev cannot measure this task, so the figures below serve only to rank trials."
    elif (gain := _late_gain(task)) is not None:
        verdict += (
            f" The later half of its {len(task.bests):,} trials added {number(gain)}, "
            f"where the noise is {number(task.noise)}."
        )
    progress = progress_table(task, trials)
    blocks: list[Block] = [
        Plot("progress", "Best score over time", progress, draw_progress, "Each dot is a trial's best."),
        Plot(
            "curves",
            "Learning curves",
            curve_table(task),
            draw_curves,
            "Orange is the best; grey stopped early.",
        ),
    ]
    return Panel(task.name, verdict, blocks)


def _verdict(evidence: Evidence) -> Verdict:
    gains = [(task, _late_gain(task)) for task in evidence.tasks]
    rising = [task.name for task, gain in gains if gain is not None and gain > task.noise]
    early = [task.name for task, gain in gains if gain is None]
    if evidence.folder.study.search.sampler == "grid":
        sentences = ["This study runs a fixed list of recipes, so only other recipes could do better."]
    elif rising:
        sentences = [
            f"Probably: the later trials still improved {listed(rising)}. Raise the budget and run again."
        ]
    elif early:
        which = "any task" if len(early) == len(gains) else listed(early)
        sentences = [
            f"Perhaps: with under {FEWEST_TRIALS} trials of {which}, it is too early to see scores level off."
        ]
    else:
        sentences = ["Probably not in this space: the later half of the trials added no more than noise."]
    if learning := [task.name for task in evidence.tasks if _was_still_learning(task)]:
        sentences.append(f"More epochs may help {listed(learning)}, whose best trial was still improving.")
    failed = sum(trial.state == "failed" for trial in evidence.trials)
    if failed:
        sentences.append(f"{counted(failed, 'trial')} failed.")
    return Verdict(
        " ".join(sentences), "caution" if failed > MANY_FAILURES * len(evidence.trials) else "neutral"
    )
