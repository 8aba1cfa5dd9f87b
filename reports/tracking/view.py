"""How a study looks in the MLflow UI: its keys, its descriptions, and the saved view that `ui` opens."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tunesemble.core.config.recipe_rules import effective
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import Checkpoint, Trial, leader
from tunesemble.reports.summary import Summary
from tunesemble.reports.terminal import number, ranged, score_notes

STUDY_TAG = "tunesemble.study"
DESCRIPTION = "mlflow.note.content"
# Older servers refuse a tag of over 5,000 characters. The UI's column picker has the rest.
MOST_TASK_COLUMNS = 8
MOST_PARAM_COLUMNS = 10
MOST_CHARTS = 3
REPORT = "report.html"
# Tags: the tasks on which a trial has the best checkpoint, and a trial's or checkpoint's ensemble weights.
LEADER, MEMBER = "leader", "ensemble_weight"
# The four main settings, each as it is logged where it has no effect. MLflow's charts leave out or misplace
# a trial that lacks a parameter, or that has a word where others have numbers.
OFF = {"smart.lambda": 0.0, "smart.epsilon": 0.0, "bregman.ratio": 0.0, "loss_scaling": "off"}
# Without the first, the UI opens on its view for generative models.
EXPERIMENT_TAGS = {
    "mlflow.experimentKind": "custom_model_development",
    DESCRIPTION: "`best/TASK` is a trial's best dev score and `dev/TASK` its curve. "
    "Checkpoints and the exported ensemble are under Models.",
}


def task_keys(folder: StudyFolder) -> dict[str, str]:
    """MLflow's keys allow few characters. Where a name had to change, its place keeps it distinct."""
    cleaned = {name: re.sub(r"[^\w\- ]", "_", name) for name in folder.tasks}
    return {name: key if key == name else f"{key}.{folder.place(name)}" for name, key in cleaned.items()}


def param_key(key: str, tasks: dict[str, str]) -> str:
    group, _, task = key.partition(".")
    return f"{group}.{tasks[task]}" if group == "task_weights" else key


def trial_params(folder: StudyFolder, trial: Trial) -> dict[str, Any]:
    """Other keys without effect would mislead the UI's comparisons, so they are only in the tag `recipe`."""
    return OFF | effective(trial.spec.recipe, folder.tasks)


def leader_tags(folder: StudyFolder, trials: list[Trial]) -> dict[int, str]:
    """By trial."""
    leads = {
        key: best.trial
        for name, key in task_keys(folder).items()
        if (best := leader(trials, folder.tasks[name]))
    }
    return {trial: ", ".join(key for key in leads if leads[key] == trial) for trial in leads.values()}


def member_tag(
    tasks: dict[str, str], summary: Summary | None, checkpoints: list[Checkpoint]
) -> dict[str, str]:
    """These checkpoints' weight in each task's ensemble. A later one may have taken a member's name."""
    if summary is None:
        return {}
    names = {checkpoint.name for checkpoint in checkpoints if checkpoint.created <= summary.created}
    weights = [
        f"{tasks[name]} {sum(task.weights[member] for member in members):.0%}"
        for name, task in summary.tasks.items()
        if (members := names & task.weights.keys())
    ]
    return {MEMBER: ", ".join(weights)} if weights else {}


def study_filter(folder: StudyFolder) -> str:
    """Studies of the same name share an experiment."""
    return f"tags.`{STUDY_TAG}` = '{folder.manifest['id']}'"


def runs_page(folder: StudyFolder, experiment: str) -> str:
    view = folder.manifest["id"]
    return f"/#/experiments/{experiment}/runs?workflowType=machine_learning&viewStateShareKey={view}"


def saved_view(folder: StudyFolder) -> tuple[str, str]:
    """An experiment tag. Left alone, the UI shows no scores and folds every trial into the study's row."""
    tasks = task_keys(folder)
    searched = dict.fromkeys(key for trial in folder.trials() for key in trial.proposal.chosen)
    scores = [f"metrics.`best/{key}`" for key in list(tasks.values())[:MOST_TASK_COLUMNS]]
    settings = [param_key(key, tasks) for key in [*OFF, *(key for key in searched if key not in OFF)]]
    params = [f"params.`{key}`" for key in settings[:MOST_PARAM_COLUMNS]]
    widths = (
        dict.fromkeys(scores, 140)
        | {"tags.`state`": 100, f"tags.`{LEADER}`": 150, f"tags.`{MEMBER}`": 200}
        | dict.fromkeys(params, 130)
        | {"attributes.`Description`": 320, "attributes.`Models`": 220}
    )
    charts = [
        {
            "uuid": f"settings-{place}",
            "type": "PARALLEL",
            "metricSectionId": "settings",
            "selectedParams": list(OFF),
            "selectedMetrics": [f"best/{key}"],
            "showAllRuns": True,
        }
        for place, key in enumerate(list(tasks.values())[:MOST_CHARTS])
    ]
    view = {
        "searchFilter": study_filter(folder),
        "orderByKey": "tags.`mlflow.runName`",  # Any order but by date unfolds the trials.
        "orderByAsc": True,
        "selectedColumns": list(widths),
        "columnOrder": list(widths),
        "columnWidths": widths,
        # The UI sorts sections by name, and this one should come first.
        "compareRunSections": [{"uuid": "settings", "name": "All trials by setting", "display": True}],
        "compareRunCharts": charts,
    }
    return f"mlflow.sharedViewState.{folder.manifest['id']}", json.dumps(view, ensure_ascii=False)


def export_description(folder: StudyFolder, summary: Summary, pages: Mapping[str, str] | None = None) -> str:
    """Markdown, for the study's run and the export's model. `pages` has links to the report and members."""
    keys, pages = task_keys(folder), pages or {}

    def linked(name: str) -> str:
        return f"[{name}]({pages[name]})" if name in pages else name

    scores = (
        f"- {keys[name]}: {task.metric} {number(task.dev)} on dev, out of fold"
        + (f"; {ranged(task.holdout)} on the holdout" if task.holdout else "")
        + ". Members: "
        + ", ".join(f"{linked(member)} ({weight:.0%})" for member, weight in task.weights.items())
        + "".join(f"\n  - {note}" for note in score_notes(task.dev_not_measured, task.holdout))
        for name, task in summary.tasks.items()
    )
    opening = f"The export and {linked(REPORT)} are in `{folder.storage.url()}`.\n"
    return "\n".join([opening, *scores])


def run_page(experiment: str, run_id: str) -> str:
    return f"#/experiments/{experiment}/runs/{run_id}"
