"""A study in MLflow: a parent run, a child run for each trial, and a logged model for each checkpoint.

Everything is found again by its tags, and metrics carry the times in the study folder, so a sync that is
cut short and repeated doubles nothing.
"""

import json
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelOutput, Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException

from tunesemble.core.config.exported import EXPORT_MANIFEST
from tunesemble.core.store.folder import StudyFolder, checkpoint_file
from tunesemble.core.store.records import Checkpoint, Trial
from tunesemble.reports.status import best_scores
from tunesemble.reports.summary import Summary, read_summary
from tunesemble.reports.tracking import artifacts, view
from tunesemble.reports.tracking.tracker import (
    artifact_root,
    chosen_uri,
    local_home,
    prepare_database,
    sqlite_file,
    tracking_uri,
)

STATUSES = {"complete": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}
RUN_TAG = "tunesemble.run"
MARK_TAG = "tunesemble.synced"
REPORT_TAG = "tunesemble.report"
STUDY = "study"
DELETED = "deleted"
LONGEST_VALUE = 5000


@dataclass
class _Run:
    id: str
    # What it was last brought up to.
    mark: str
    deleted: bool
    tags: dict[str, str]
    params: set[str]
    # By name; None until they are needed.
    models: dict[str, LoggedModel] | None = None
    # Known to show as running, which spares a write at each checkpoint.
    running: bool = False


@dataclass
class _Model:
    """A checkpoint or an export. The `location` tag says where it is in the study folder."""

    name: str
    tags: dict[str, str]
    step: int
    created: float
    metrics: dict[str, float]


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
    return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:LONGEST_VALUE]


def _key(trial: Trial) -> str:
    """A number is used again if the user deletes the last trial."""
    return f"{trial.number} {_milliseconds(trial.proposal.created)}"


def _last_change(trial: Trial) -> float:
    return max(record.created for record in (trial.proposal, *trial.checkpoints, trial.outcome) if record)


def _experiment_names(folder: StudyFolder) -> tuple[str, str]:
    """A deleted experiment keeps its name but takes no runs, so there is a spare."""
    return folder.study.name, f"{folder.study.name} ({folder.manifest['id'][:8]})"


def find_experiment(client: MlflowClient, folder: StudyFolder) -> str | None:
    found = map(client.get_experiment_by_name, _experiment_names(folder))
    return next((each.experiment_id for each in found if each and each.lifecycle_stage == "active"), None)


class MlflowRecord:
    def __init__(self, folder: StudyFolder) -> None:
        if not chosen_uri(folder):
            prepare_database(local_home(folder))
            artifacts.follow_move(local_home(folder))
        self.folder, self.client = folder, MlflowClient(tracking_uri(folder))
        self.tasks = view.task_keys(folder)
        # Part of every mark, so that locations are rewritten when the folder has moved.
        self.place = zlib.crc32(folder.storage.url().encode(errors="replace"))
        self.experiment = find_experiment(self.client, folder) or self._create_experiment()
        self.uploading = False
        self.saved_view: tuple[str, str] | None = None
        self.runs: dict[str, _Run] = {}
        found = _pages(self.client.search_runs, [self.experiment], view.study_filter(folder), ViewType.ALL)
        for run in sorted(found, key=lambda run: MARK_TAG not in run.data.tags):
            self._remember(run)
        if STUDY not in self.runs:
            created = min((trial.proposal.created for trial in folder.trials()), default=None)
            self._create(STUDY, f"study {folder.study.name}", created, {})

    def _create_experiment(self) -> str:
        usual, spare = _experiment_names(self.folder)
        existing = self.client.get_experiment_by_name(usual)
        is_server = tracking_uri(self.folder).startswith(("http", "databricks"))
        # Studies of one name share the place, so it must outlive the folder of the first.
        shared = sqlite_file(chosen_uri(self.folder))
        try:
            return self.client.create_experiment(
                spare if existing and existing.lifecycle_stage == "deleted" else usual,
                None if is_server else artifact_root(shared.parent if shared else local_home(self.folder)),
                view.EXPERIMENT_TAGS,
            )
        except MlflowException:
            # Another study of this name may have created it since we looked.
            if found := find_experiment(self.client, self.folder):
                return found
            raise

    def _remember(self, run: Run) -> _Run:
        tags, deleted = run.data.tags, run.info.lifecycle_stage == "deleted"
        key = STUDY if tags[RUN_TAG] == STUDY else f"{tags[RUN_TAG]} {run.info.start_time}"
        if key not in self.runs:
            self.runs[key] = _Run(
                run.info.run_id, tags.get(MARK_TAG, ""), deleted, tags, set(run.data.params)
            )
        elif not deleted:  # A request that timed out was carried out after its repeat.
            self.client.delete_run(run.info.run_id)
        return self.runs[key]

    def _create(self, role: str, name: str, created: float | None, tags: dict[str, str]) -> _Run:
        tags = tags | {view.STUDY_TAG: self.folder.manifest["id"], RUN_TAG: role}
        start = _milliseconds(created) if created else None
        run = self._remember(self.client.create_run(self.experiment, start, tags, name))
        run.models, run.running = {}, True
        return run

    def sync(self, active: bool) -> Iterator[None]:
        """Yields after each run that it writes. In an `active` search, unfinished trials are running."""
        trials, summary = self.folder.trials(), read_summary(self.folder)
        leaders = view.leader_tags(self.folder, trials)
        if (saved_view := view.saved_view(self.folder)) != self.saved_view:
            self.client.set_experiment_tag(self.experiment, *saved_view)
            self.saved_view = saved_view
        for trial in trials:
            status = STATUSES.get(trial.state, "RUNNING" if active else "SCHEDULED")
            standing = view.member_tag(self.tasks, summary, trial.checkpoints)
            marked = _checksum([summary.digest if summary and standing else None, leaders.get(trial.number)])
            standing |= {view.LEADER: leaders[trial.number]} if trial.number in leaders else {}
            mark = f"{len(trial.checkpoints)} {len(trial.kept)} {status} {self.place} {marked}"
            run = self.runs.get(_key(trial)) or self._create_trial(trial)
            if run.mark != mark and not run.deleted:  # The user's choice stands.
                self._log_models(run, [self._checkpoint(trial, each, summary) for each in trial.checkpoints])
                self._sync_trial(run, trial, status, mark, standing)
                yield
        for key in self.runs.keys() - {STUDY, *map(_key, trials)}:
            if (run := self.runs[key]).mark != DELETED and not run.deleted:
                self._mark_deleted(run)
                yield
        self._sync_study(self.runs[STUDY], trials, summary, active)
        if summary and not active and not (study := self.runs[STUDY]).deleted:
            if self.folder.study.tracking.upload:
                self.uploading = True
                self._attach_files(study, summary)
                self.uploading = False
            for name, model in self._models(study).items() if not chosen_uri(self.folder) else ():
                if name != _export_name(summary):
                    artifacts.release_export(self.client, model)

    def _attach_files(self, run: _Run, summary: Summary) -> None:
        storage, manifest = self.folder.storage, f"export/{EXPORT_MANIFEST}"
        # The own record's copy is cheap. Another's is drawn afresh, so only for a new export.
        is_due = not chosen_uri(self.folder) or run.tags.get(REPORT_TAG) != str(summary.created)
        if is_due and storage.exists(view.REPORT):
            artifacts.attach_report(self.client, run.id, self.folder)
            self.client.set_tag(run.id, REPORT_TAG, str(summary.created))
        model = self._models(run).get(_export_name(summary))
        if model and storage.exists(manifest) and storage.read_json(manifest)["digest"] == summary.digest:
            artifacts.attach_export(self.client, model, self.folder)

    def _mark_deleted(self, run: _Run) -> None:
        """Its number and its files' names may by now belong to another trial."""
        for model in self._models(run).values():
            self._relocate(model, _located("its trial was deleted"))
        self._drop_standing(run, {})
        self.client.log_batch(run.id, tags=[RunTag("state", DELETED), RunTag(MARK_TAG, DELETED)])
        run.mark = DELETED

    def _create_trial(self, trial: Trial) -> _Run:
        proposal = trial.proposal
        tags = {"mlflow.parentRunId": self.runs[STUDY].id, "origin": proposal.origin}
        tags |= {"turn": proposal.turn or "all tasks"} if proposal.origin == "sampled" else {}
        return self._create(str(trial.number), f"trial-{trial.number:04d}", proposal.created, tags)

    def _drop_standing(self, run: _Run, kept: dict[str, str]) -> None:
        for key in ({view.LEADER, view.MEMBER} - kept.keys()) & run.tags.keys():
            self.client.delete_tag(run.id, key)
            del run.tags[key]

    def _sync_trial(self, run: _Run, trial: Trial, status: str, mark: str, standing: dict[str, str]) -> None:
        self._drop_standing(run, standing)
        tags, params = {"state": trial.state} | standing, view.trial_params(self.folder, trial)
        if not run.mark:
            tags["recipe"] = _text(trial.spec.recipe.model_dump(mode="json"))
        if trial.outcome and trial.outcome.reason:
            tags["reason"] = trial.outcome.reason
            if status not in run.mark:  # Only once, since the user may write here too.
                tags[view.DESCRIPTION] = f"{trial.state.capitalize()} ({trial.outcome.reason})"
        self._finish(run, mark, status, _last_change(trial), tags, params)

    def _checkpoint(self, trial: Trial, checkpoint: Checkpoint, summary: Summary | None) -> _Model:
        weights = self.folder.storage.url(checkpoint_file(checkpoint, "safetensors"))
        location = weights if checkpoint.step in trial.kept else "weights not kept"
        so_far = Trial(trial.proposal, [c for c in trial.checkpoints if c.step <= checkpoint.step])
        series = {
            "dev": checkpoint.scores,
            "best": best_scores(so_far),
            "train_loss": checkpoint.train_losses,
        }
        metrics = {
            f"{kind}/{self.tasks[task]}": value for kind in series for task, value in series[kind].items()
        }
        tags = _located(location) | {"weights_sha256": checkpoint.weights_sha256}
        tags |= view.member_tag(self.tasks, summary, [checkpoint])
        return _Model(checkpoint.name, tags, checkpoint.step, checkpoint.created, metrics)

    def _models(self, run: _Run) -> dict[str, LoggedModel]:
        if run.models is None:
            found = _pages(self.client.search_logged_models, [self.experiment], f"source_run_id = '{run.id}'")
            run.models = {model.name: model for model in found}
        return run.models

    def _log_models(self, run: _Run, wanted: list[_Model]) -> None:
        """A model is READY only once its metrics and its link from the run are there."""
        logged, pending = self._models(run), {}
        was_cut_short = any(model.status != "READY" for model in logged.values())
        for model in wanted:
            if model.name not in logged:
                logged[model.name] = self.client.create_logged_model(
                    self.experiment, model.name, run.id, model.tags
                )
            self._relocate(logged[model.name], model.tags)
            if logged[model.name].status != "READY":
                pending[logged[model.name].model_id] = model
        if not pending:
            return
        metrics = [
            Metric(key, value, _milliseconds(model.created), model.step, model_id=model_id)
            for model_id, model in pending.items()
            for key, value in model.metrics.items()
        ]
        self.client.log_batch(run.id, metrics=metrics)
        outputs = self.client.get_run(run.id).outputs if was_cut_short else None
        linked = {output.model_id for output in outputs.model_outputs} if outputs else set()
        if links := [
            LoggedModelOutput(key, model.step) for key, model in pending.items() if key not in linked
        ]:
            self.client.log_outputs(run.id, links)
        for model_id, model in pending.items():
            logged[model.name] = self.client.finalize_logged_model(model_id, "READY")

    def _relocate(self, model: LoggedModel, tags: dict[str, str]) -> None:
        if view.MEMBER in model.tags and view.MEMBER not in tags:
            self.client.delete_logged_model_tag(model.model_id, view.MEMBER)
            del model.tags[view.MEMBER]
        if any(model.tags.get(key) != tags.get(key) for key in ("location", view.MEMBER)):
            self.client.set_logged_model_tags(model.model_id, tags)
            model.tags.update(tags)

    def _finish(
        self, run: _Run, mark: str, status: str, ended: float, tags: dict[str, str], params: dict[str, Any]
    ) -> None:
        """The mark is written last."""
        if status != "RUNNING":
            run.running = False
            self.client.set_terminated(run.id, status, _milliseconds(ended))
        elif not run.running:
            self.client.update_run(run.id, status=status)
            run.running = True
        keys = {view.param_key(key, self.tasks): value for key, value in params.items()}
        if new := [Param(key, _text(value)) for key, value in keys.items() if key not in run.params]:
            self.client.log_batch(run.id, params=new)
            run.params |= keys.keys()
        self.client.log_batch(run.id, tags=[RunTag(*tag) for tag in (tags | {MARK_TAG: mark}).items()])
        run.mark, run.tags = mark, run.tags | tags

    def _sync_study(self, run: _Run, trials: list[Trial], summary: Summary | None, active: bool) -> None:
        storage = self.folder.storage
        exported = summary.created if summary else 0.0
        ended = 0.0 if active else max([exported, *map(_last_change, trials)])
        status = "RUNNING" if active else "FINISHED" if summary and ended == exported else _unexported(trials)
        # Tags, not params, since settings may change between runs and params cannot.
        tags = {
            key: _text(self.folder.manifest["study"][key]) for key in ("tasks", "recipe", "space", "search")
        }
        tags["folder"] = storage.url()
        if earlier := self.folder.manifest.get("earlier"):
            tags["from"] = f"{earlier['name']} ({earlier['id']})"
        mark = f"{status} {ended} {exported} {self.folder.study.tracking.upload} {_checksum(tags)}"
        if run.mark == mark or run.deleted:
            return
        if summary:
            export = self._export(summary, trials)
            for name, older in self._models(run).items():
                if name != export.name:
                    self._relocate(older, _located("replaced by a later export"))
            self._log_models(run, [export])
            tags |= {"export": export.tags["location"], view.DESCRIPTION: export.tags[view.DESCRIPTION]}
        self._finish(run, mark, status, ended, tags, {})

    def _export(self, summary: Summary, trials: list[Trial]) -> _Model:
        metrics = {}
        for task, scores in summary.tasks.items():
            if scores.dev is not None:
                metrics[f"ensemble_dev/{self.tasks[task]}"] = scores.dev
            if scores.holdout and scores.holdout.score is not None:
                metrics[f"ensemble_holdout/{self.tasks[task]}"] = scores.holdout.score
                for metric, other in (scores.holdout.others or {}).items():
                    if other.score is not None:
                        metrics[f"ensemble_holdout_{metric}/{self.tasks[task]}"] = other.score
        pages = {
            checkpoint.name: view.run_page(self.experiment, self.runs[_key(trial)].id)
            for trial in trials
            for checkpoint in trial.checkpoints
        }
        if self.folder.study.tracking.upload:
            study = view.run_page(self.experiment, self.runs[STUDY].id)
            pages[view.REPORT] = f"{study}/artifacts/{view.REPORT}"
        tags = {
            "location": self.folder.storage.url("export"),
            "digest": summary.digest,
            view.DESCRIPTION: _text(view.export_description(self.folder, summary, pages)),
        }
        return _Model(_export_name(summary), tags, sum(summary.trials.values()), summary.created, metrics)


def _export_name(summary: Summary) -> str:
    return f"ensemble-{summary.digest[:8]}-{summary.holdout_openings}"


def _checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(content).encode())


def _located(location: str) -> dict[str, str]:
    """The UI shows a model's description, but not its tags."""
    return {"location": location, view.DESCRIPTION: f"Location: `{location}`"}


def _unexported(trials: list[Trial]) -> str:
    """The status of a study that is at rest and has no export of its present trials."""
    if not trials or any(trial.outcome is None for trial in trials):
        return "SCHEDULED"
    return "FINISHED" if any(trial.checkpoints for trial in trials) else "FAILED"
