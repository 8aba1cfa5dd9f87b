"""A study in MLflow: a parent run, a child run for each trial, and a logged model for each checkpoint.

Everything is found again by its tags, and metrics carry the times in the study folder, so a sync that is
cut short and repeated doubles nothing.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Metric, Param, Run, RunTag, ViewType

from tunesemble.core.folder import StudyFolder, checkpoint_file
from tunesemble.core.recipe_rules import effective
from tunesemble.core.records import Checkpoint, Trial
from tunesemble.reports.status import best_scores
from tunesemble.reports.summary import SUMMARY
from tunesemble.reports.tracking import local_home, tracking_uri

STATUSES = {"complete": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}


def _pages(search: Callable[..., Any], *arguments: Any, **options: Any) -> Iterator[Any]:
    token = None
    while True:
        page = search(*arguments, **options, page_token=token)
        yield from page
        if not (token := page.token):
            return


def _milliseconds(seconds: float) -> int:
    return int(seconds * 1000)


def _text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:6000]


class MlflowRecord:
    def __init__(self, folder: StudyFolder) -> None:
        self.folder, self.uri = folder, tracking_uri(folder)
        self.client = MlflowClient(self.uri)
        self.writes = 0
        # MLflow's keys allow few characters. Where a name had to change, its place keeps it distinct.
        cleaned = {name: re.sub(r"[^\w\- ]", "_", name) for name in folder.tasks}
        self.keys = {
            name: key if key == name else f"{key}.{folder.place(name)}" for name, key in cleaned.items()
        }
        self.experiment = self._experiment()
        ours = f"tags.`tunesemble.study` = '{folder.manifest['id']}'"
        runs = _pages(self.client.search_runs, [self.experiment], ours, ViewType.ALL)
        # By trial number, or "study" for the parent: the run's id and what it was last brought up to.
        self.runs: dict[str, str] = {}
        self.synced: dict[str, str] = {}
        self.deleted: set[str] = set()
        for run in runs:
            self._remember(run)
        if "study" not in self.runs:
            self._create("study", folder.study.name, None, {"folder": folder.storage.url()})

    def _experiment(self) -> str:
        name = self.folder.study.name
        if found := self.client.get_experiment_by_name(name):
            return found.experiment_id
        # Otherwise a database of our own would put artifacts in the working directory.
        location = (
            None if self.uri.startswith("http") else (local_home(self.folder) / "mlflow-artifacts").as_uri()
        )
        # Without the tag, the UI opens on its view for generative models.
        return self.client.create_experiment(
            name, location, {"mlflow.experimentKind": "custom_model_development"}
        )

    def _remember(self, run: Run) -> None:
        key = run.data.tags["tunesemble.run"]
        self.runs[key], self.synced[key] = run.info.run_id, run.data.tags.get("tunesemble.synced", "")
        if run.info.lifecycle_stage == "deleted":  # The user's choice stands.
            self.deleted.add(key)

    def _create(self, key: str, name: str, created: float | None, tags: dict[str, str]) -> None:
        tags = tags | {"tunesemble.study": self.folder.manifest["id"], "tunesemble.run": key}
        self._remember(
            self.client.create_run(self.experiment, _milliseconds(created) if created else None, tags, name)
        )

    def _mark(self, key: str, mark: str) -> None:
        self.client.set_tag(self.runs[key], "tunesemble.synced", mark)
        self.synced[key] = mark
        self.writes += 1

    def sync(self, active: bool) -> None:
        """`active` says that the search is still going, so that unfinished trials are running."""
        for trial in self.folder.trials():
            status = STATUSES.get(trial.state, "RUNNING" if active else "SCHEDULED")
            key, mark = str(trial.number), f"{len(trial.checkpoints)} {len(trial.kept)} {status}"
            if self.synced.get(key) != mark and key not in self.deleted:
                self._sync_trial(trial, key, status)
                self._mark(key, mark)
        if "study" not in self.deleted:
            self._sync_study("RUNNING" if active else "FINISHED")

    def _sync_trial(self, trial: Trial, key: str, status: str) -> None:
        proposal = trial.proposal
        if key not in self.runs:
            tags = {"mlflow.parentRunId": self.runs["study"], "origin": proposal.origin}
            tags |= {"turn": proposal.turn or "all tasks"} if proposal.origin == "sampled" else {}
            self._create(key, f"trial-{trial.number:04d}", proposal.created, tags)
        run = self.runs[key]
        if not self.synced[key]:
            # Keys without effect would mislead the UI's comparisons, so they are only in the tag.
            values = effective(trial.spec.recipe, self.folder.tasks)
            params = [Param(self._param_key(name), _text(value)) for name, value in values.items()]
            self.client.log_batch(
                run, params=params, tags=[RunTag("recipe", _text(trial.spec.recipe.model_dump(mode="json")))]
            )
        models = self._models(run)
        for index, checkpoint in enumerate(trial.checkpoints):
            kept = checkpoint.step in trial.kept
            location = (
                self.folder.storage.url(checkpoint_file(checkpoint, "safetensors"))
                if kept
                else "weights not kept"
            )
            best = best_scores(Trial(proposal, trial.checkpoints[: index + 1]))
            self._log_model(
                run,
                models,
                checkpoint.name,
                location,
                checkpoint.step,
                self._checkpoint_metrics(checkpoint, best),
            )
        tags = {"state": trial.state}
        if trial.outcome and trial.outcome.reason:
            tags["reason"] = trial.outcome.reason
        self.client.log_batch(run, tags=[RunTag(*tag) for tag in tags.items()])
        self._set_status(run, status, trial.outcome.created if trial.outcome else None)

    def _param_key(self, key: str) -> str:
        group, _, task = key.partition(".")
        return f"{group}.{self.keys[task]}" if group == "task_weights" else key

    def _checkpoint_metrics(
        self, checkpoint: Checkpoint, best: dict[str, float]
    ) -> list[tuple[str, float, float]]:
        series = {"dev": checkpoint.scores, "best": best, "train_loss": checkpoint.train_losses}
        return [
            (f"{kind}/{self.keys[task]}", value, checkpoint.created)
            for kind, by_task in series.items()
            for task, value in by_task.items()
        ]

    def _models(self, run: str) -> dict[str, Any]:
        found = _pages(self.client.search_logged_models, [self.experiment], f"source_run_id = '{run}'")
        return {model.name: model for model in found}

    def _log_model(
        self,
        run: str,
        models: dict[str, Any],
        name: str,
        location: str,
        step: int,
        metrics: list[tuple[str, float, float]],
    ) -> None:
        """The files stay in the study folder; the record says where."""
        model = models.get(name) or self.client.create_logged_model(
            self.experiment, name, run, {"location": location}
        )
        if model.tags.get("location") != location:
            self.client.set_logged_model_tags(model.model_id, {"location": location})
        if model.status == "READY":
            return
        rows = [
            Metric(key, value, _milliseconds(when), step, model_id=model.model_id)
            for key, value, when in metrics
        ]
        self.client.log_batch(run, metrics=rows)
        outputs = self.client.get_run(run).outputs if name in models else None
        if not (outputs and any(output.model_id == model.model_id for output in outputs.model_outputs)):
            self.client.log_outputs(run, [LoggedModelOutput(model.model_id, step)])
        self.client.finalize_logged_model(model.model_id, "READY")

    def _set_status(self, run: str, status: str, ended: float | None) -> None:
        if status in ("RUNNING", "SCHEDULED"):
            self.client.update_run(run, status=status)
        else:
            self.client.set_terminated(run, status, _milliseconds(ended) if ended else None)

    def _sync_study(self, status: str) -> None:
        storage, run = self.folder.storage, self.runs["study"]
        summary = storage.read_json(SUMMARY) if storage.exists(SUMMARY) else None
        name = f"ensemble-{summary['digest'][:8]}-{summary['holdout_openings']}" if summary else ""
        if self.synced["study"] == (mark := f"{name} {status}"):
            return
        # Tags, not params, since settings may change between runs and params cannot.
        settings = self.folder.manifest["study"]
        self.client.log_batch(
            run, tags=[RunTag(key, _text(settings[key])) for key in ("tasks", "recipe", "space", "search")]
        )
        if summary:
            models, export = self._models(run), storage.url("export")
            for older in (
                model
                for model in models.values()
                if model.name != name and model.tags.get("location") == export
            ):
                self.client.set_logged_model_tags(older.model_id, {"location": "replaced by a later export"})
            step = sum(summary["trials"].values())
            self._log_model(run, models, name, export, step, list(self._ensemble_metrics(summary)))
            self.client.set_tag(run, "export", export)
        self._set_status(run, status, None)
        self._mark("study", mark)

    def _ensemble_metrics(self, summary: dict[str, Any]) -> Iterator[tuple[str, float, float]]:
        for task, scores in summary["tasks"].items():
            yield f"ensemble_dev/{self.keys[task]}", scores["dev"], summary["created"]
            if scores["holdout"]:
                yield f"ensemble_holdout/{self.keys[task]}", scores["holdout"]["score"], summary["created"]
