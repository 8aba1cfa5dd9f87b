"""How a study looks in the MLflow UI: its keys, its descriptions, and the saved view that `ui` opens."""

import json
import re

from tunesemble.core.store.folder import StudyFolder
from tunesemble.reports.summary import Summary
from tunesemble.reports.terminal import number, ranged, score_notes

STUDY_TAG = "tunesemble.study"
DESCRIPTION = "mlflow.note.content"
# Older servers refuse a tag of over 5,000 characters. The UI's column picker has the rest.
MOST_TASK_COLUMNS = 8
MOST_PARAM_COLUMNS = 8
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
    widths = dict.fromkeys(scores, 140) | {
        "tags.`state`": 100,
        "attributes.`Description`": 320,
        "attributes.`Models`": 220,
    }
    params = [f"params.`{param_key(key, tasks)}`" for key in list(searched)[:MOST_PARAM_COLUMNS]]
    view = {
        "searchFilter": study_filter(folder),
        "orderByKey": "tags.`mlflow.runName`",  # Any order but by date unfolds the trials.
        "orderByAsc": True,
        "selectedColumns": [*widths, *params],
        "columnOrder": [*widths, *params],
        "columnWidths": widths,
    }
    return f"mlflow.sharedViewState.{folder.manifest['id']}", json.dumps(view, ensure_ascii=False)


def export_description(folder: StudyFolder, summary: Summary) -> str:
    """Markdown, for the study's run and the export's model."""
    keys, export = task_keys(folder), folder.storage.url("export")
    scores = (
        f"- {keys[name]}: {task.metric} {number(task.dev)} on dev, out of fold"
        + (f"; {ranged(task.holdout)} on the holdout" if task.holdout else "")
        + f". Members: {', '.join(task.weights)}"
        + "".join(f"\n  - {note}" for note in score_notes(task.dev_not_measured, task.holdout))
        for name, task in summary.tasks.items()
    )
    opening = f"Exported to `{export}`. Open it with `tunesemble.load` or `mlflow.pyfunc.load_model`.\n"
    return "\n".join([opening, *scores])
