"""Which settings mattered?"""

import math
from functools import partial
from typing import Any, NamedTuple

import pandas as pd

from tunesemble.core.config.dimensions import Choices, Dimension, Range
from tunesemble.core.config.recipe import Recipe
from tunesemble.core.config.recipe_rules import effective
from tunesemble.core.errors import InputError
from tunesemble.core.store.folder import StudyFolder
from tunesemble.reports.html.blocks import (
    SPREAD,
    Answer,
    Block,
    Panel,
    Plot,
    Table,
    Verdict,
    percent,
)
from tunesemble.reports.html.evidence import Evidence, TaskEvidence
from tunesemble.reports.html.importance import FEWEST_TRIALS, MOST_LEVELS, importance
from tunesemble.reports.html.plots import draw_choice_slice, draw_numeric_slice
from tunesemble.reports.status import over_seeds
from tunesemble.reports.terminal import counted, duration, listed, number, settings

SLICES_SHOWN = 3
MOST_CHOICES_DRAWN = 10
EDGE = 0.1  # of a range, at either end
GUIDE = (
    "A setting is one key of the recipe, such as the learning rate. In the plots each dot is a trial's best "
    "dev score: blue if it ran to the end, grey if it was stopped early, orange for the best."
)


class Findings(NamedTuple):
    panel: Panel
    clear: list[str] | None  # None if the trials are too few to say
    at_edge: list[str]
    best_recipe: str | None  # of an ablation


def answer(evidence: Evidence) -> Answer:
    folder = evidence.folder
    # A change to the fixed recipe between runs is a setting too.
    keys = {key for trial in evidence.trials for key in trial.proposal.chosen}.union(folder.study.recipe)
    used = {trial.number: effective(trial.spec.recipe, folder.tasks) for trial in evidence.trials}
    values = pd.DataFrame.from_dict(used, orient="index").filter(sorted(keys - {"seed"}))
    recipes = over_seeds(evidence.trials) if folder.study.search.is_ablation else []
    findings = [_of_task(task, values, searched_space(folder), recipes) for task in evidence.tasks]
    return Answer(_verdict(findings), GUIDE, [each.panel for each in findings])


def searched_space(folder: StudyFolder) -> dict[str, Dimension]:
    if (stored := folder.manifest.get("space")) is None:
        return folder.study.dimensions or {}
    return {
        key: Choices(given) if isinstance(given, list) else Range(**given) for key, given in stored.items()
    }


def trial_table(task: TaskEvidence) -> pd.DataFrame:
    """The trials that have run their course. A pruned one counts with its best score until then."""
    rows = [
        (t.number, t.state, c.scores[task.name])
        for t, c in task.bests
        if t.state in ("complete", "pruned") and not t.is_baseline
    ]
    table = pd.DataFrame(rows, columns=["trial", "state", "dev"]).astype({"dev": float})
    return table.assign(best=(task.sign * table["dev"]).rank(method="first", ascending=False) == 1)


def varied_settings(task: TaskEvidence, values: pd.DataFrame) -> pd.DataFrame:
    """Those that differ between these trials, as numbers or words."""

    def comparable(value: Any) -> Any:
        if not isinstance(value, list):
            return str(value) if isinstance(value, bool) else value
        # The only list is of the tasks trained, which always has this one.
        others = [name for name in value if name != task.name]
        return (
            "all"
            if len(value) == len(task.folder.tasks)
            else f"with {'+'.join(others)}"
            if others
            else "alone"
        )

    values = values.reset_index(drop=True).map(comparable)
    if "clip" in values:  # the one setting whose null is a choice, not a default
        values["clip"] = values["clip"].fillna(math.inf)
    return values.loc[:, values.nunique() > 1]


def edge_table(best: dict[str, Any], space: dict[str, Dimension]) -> pd.DataFrame:
    rows = []
    for key, value in best.items():
        dimension = space.get(key)
        if isinstance(dimension, Range):
            low, high, reach = dimension.low, dimension.high, EDGE
        elif dimension and len(dimension.values) > 2 and {type(v) for v in dimension.values} <= {int, float}:
            low, high, reach = min(dimension.values), max(dimension.values), 0.0
        else:
            continue
        if not low <= value <= high:  # without effect in this trial, or from before the space was changed
            continue
        scale = math.log if isinstance(dimension, Range) and dimension.log else float
        place = (scale(value) - scale(low)) / (scale(high) - scale(low))
        step = 1 if isinstance(low, int) else 1e-9
        for end, distance, beyond in (("low", place, low - step), ("high", 1 - place, high + step)):
            if distance <= reach and _is_allowed(key, beyond):
                rows.append((key, f"{value:.3g}", f"{low:.3g} to {high:.3g}", end))
    return pd.DataFrame(rows, columns=["setting", "value", "range", "end"])


def _as_tried(dimension: Dimension, tried: pd.Series) -> Dimension:
    """A search widens its default ranges as it goes, and the study stores them as they began."""
    if not isinstance(dimension, Range):
        return dimension
    reached = [
        dimension.low,
        dimension.high,
        *map(type(dimension.low), tried[tried.between(0, math.inf, "neither")]),
    ]
    return Range(low=min(reached), high=max(reached), log=dimension.log)


def _is_allowed(key: str, value: float) -> bool:
    """A range that ends where the setting itself does, such as at a strength of 0, cannot be widened."""
    try:
        Recipe().with_values({key: value})
    except InputError:
        return False
    return True


def recipe_table(task: TaskEvidence, recipes: list[dict[str, Any]]) -> pd.DataFrame:
    """Best first."""
    rows = [
        (settings(recipe["chosen"]), recipe["seeds"], scores["mean"], scores["std"], recipe["seconds"])
        for recipe in recipes
        if (scores := recipe["dev"].get(task.name))
    ]
    table = pd.DataFrame(rows, columns=["recipe", "seeds", "dev", "dev" + SPREAD, "training"])
    return table.sort_values("dev", ascending=task.sign < 0, kind="stable")


def _of_task(
    task: TaskEvidence, values: pd.DataFrame, space: dict[str, Dimension], recipes: list[dict[str, Any]]
) -> Findings:
    trials, compared = trial_table(task), recipe_table(task, recipes)
    values = varied_settings(task, values.loc[trials["trial"]])
    ranking = importance(values, task.sign * trials["dev"])
    best = values.loc[trials["best"].idxmax()].to_dict() if len(trials) else {}
    edges = edge_table(best, {key: _as_tried(space[key], values[key]) for key in best if key in space})
    # Without a ranking, the settings with the most values have the most to show.
    order = ranking["setting"] if len(ranking) else values.nunique().sort_values(ascending=False).index
    blocks: list[Block] = [
        Table(
            "recipes",
            "Each recipe",
            compared,
            "Mean ± standard deviation over seeds.",
            {"training": duration},
            rows_shown=40,
        ),
        Table(
            "importance",
            "Importance",
            ranking[["setting", "share"]].assign(
                evidence=ranking["clear"].map({True: "clear", False: "could be luck"})
            ),
            "The share of the differences between the trials' ranks that the setting explains, beyond luck.",
            {"share": percent},
            bar="share",
            rows_shown=6,
        ),
        *(_slice(trials, values[key], space.get(key)) for key in order[:SLICES_SHOWN]),
        Table(
            "edges",
            "Where the best trial is at the edge of a range",
            edges,
            "If such a setting matters, a wider range under `space` may do better.",
        ),
    ]
    verdict = f"{_recipe_verdict(compared)} {_ranking_verdict(len(trials), values, ranking)}".strip()
    return Findings(
        Panel(task.name, verdict, blocks),
        ranking.loc[ranking["clear"], "setting"].tolist() if len(ranking) else None,
        edges["setting"].tolist(),
        compared["recipe"].iloc[0] if len(compared) > 1 else None,
    )


def _slice(trials: pd.DataFrame, values: pd.Series, dimension: Dimension | None) -> Plot:
    key = str(values.name)
    rows = trials.assign(value=values).dropna().sort_values("value")
    is_numeric = pd.api.types.is_numeric_dtype(values)
    if is_numeric and (values.nunique() > MOST_LEVELS or isinstance(dimension, Range)):
        log = values.min() > 0 and (
            dimension.log if isinstance(dimension, Range) else values.max() > 4 * values.min()
        )
        return Plot(f"slice-{key}", key, rows, partial(draw_numeric_slice, log=log))
    rows["value"] = rows["value"].map("{:.3g}".format if is_numeric else str)
    commonest = rows["value"].value_counts().index[:MOST_CHOICES_DRAWN]
    rows["value"] = rows["value"].where(rows["value"].isin(commonest), "others")
    return Plot(f"slice-{key}", key, rows, draw_choice_slice)


def _recipe_verdict(compared: pd.DataFrame) -> str:
    if len(compared) < 2:
        return ""
    means, spreads = compared["dev"].iloc[:2], compared["dev" + SPREAD].iloc[:2]
    lead = means.max() - means.min()
    if spreads.isna().any():
        weight = "one seed cannot tell that from luck"
    else:
        weight = f"that is {'more than' if lead > spreads.max() else 'within'} the spread between seeds"
    return f"The best recipe leads the next by {number(lead)}; {weight}."


def _ranking_verdict(trials: int, values: pd.DataFrame, ranking: pd.DataFrame) -> str:
    if values.empty:
        return f"No setting varied over {counted(trials, 'finished trial')}."
    if ranking.empty:
        return f"Too few trials to rank the settings: {trials}, where it takes at least {FEWEST_TRIALS}."
    clear = [f"{row.setting} ({percent(row.share)})" for row in ranking.itertuples() if row.clear]
    if not clear:
        return f"Over {trials:,} trials, no setting stands out from luck."
    return f"Over {trials:,} trials, what clearly mattered is {listed(clear)}."


def _by_task(picks: dict[str, str]) -> str:
    tasks_of = {pick: [task for task in picks if picks[task] == pick] for pick in picks.values()}
    return "; ".join(f"{pick} for {listed(tasks)}" for pick, tasks in tasks_of.items())


def _verdict(findings: list[Findings]) -> Verdict:
    if leading := {each.panel.task: each.clear[0] for each in findings if each.clear}:
        text = f"What mattered most was {_by_task(leading)}."
    elif best := {each.panel.task: each.best_recipe for each in findings if each.best_recipe}:
        text = f"The best mean score, perhaps by luck, came from {_by_task(best)}."
    elif any(each.clear is not None for each in findings):
        text = "No setting stands out from luck so far."
    else:
        text = f"There is too little to tell: it takes {FEWEST_TRIALS} varied trials of a task."
    if edges := sorted({key for each in findings for key in each.at_edge if key in (each.clear or ())}):
        return Verdict(f"{text} The best value of {listed(edges)} is at the edge of its range.", "caution")
    return Verdict(text)
