"""From a study file to trials: what `train`, `search` and `run` share."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

from tunesemble.core.config.dimensions import Choices
from tunesemble.core.config.study_file import Changes, StudySource, load_study
from tunesemble.core.data.dataset import prepare
from tunesemble.core.errors import InputError, RunError
from tunesemble.core.models.pretrained import Pretrained
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.folder_setup import data_rules, describe_rows, refuse_unusable, set_up
from tunesemble.core.store.lease import Lease
from tunesemble.core.store.records import Proposal, next_number
from tunesemble.core.store.storage import Storage, file_name
from tunesemble.core.store.study_encoders import StudyEncoders, pin_encoder
from tunesemble.core.user_code import run_listed
from tunesemble.ensembling.selection import check_settings, freeze_ensemble, needed_checkpoints, refuse_empty
from tunesemble.inheritance import Inheritance, inheritance_notes
from tunesemble.plugin_checks import check_plugins
from tunesemble.reports.progress import SearchProgress, StatusLine
from tunesemble.reports.row_notes import row_notes
from tunesemble.reports.status import best_scores, study_status
from tunesemble.reports.terminal import number, say
from tunesemble.reports.tracking.tracker import Tracker
from tunesemble.search.budget import is_late
from tunesemble.search.cluster_use import cluster_address
from tunesemble.search.defaults import fixed_recipe
from tunesemble.search.job_record import update_job_record
from tunesemble.search.retention import enforce_budget
from tunesemble.search.shortlist import shortlist
from tunesemble.search.space import Space
from tunesemble.search.tune.launch import Driver, run_search
from tunesemble.stages import export_and_score


class Plan:
    """A study that has been read and checked. Nothing has been written yet."""

    def __init__(
        self,
        source: StudySource,
        out: str | os.PathLike[str] | None,
        changes: Changes,
        from_: str | os.PathLike[str] | None = None,
    ) -> None:
        self.started = time.time()
        self.study, frames = load_study(source, changes)
        check_settings(self.study.ensemble)
        self.storage = Storage(out or f"runs/{file_name(self.study.name)}")
        self.inherited = Inheritance.of(self.study, self.storage, from_)
        self.plugins = run_listed(self.study.plugins)  # Again, since an earlier study may have run its own.
        rules, self.earlier = data_rules(self.storage), self.inherited.earlier
        self.dataset = prepare(self.study.tasks, self.study.split, frames, rules, self.inherited.seen)
        self.tasks = self.dataset.definitions
        refuse_unusable(self.storage, self.study, self.dataset)
        check_plugins(self.study, self.plugins, self.dataset, self.storage)
        self.encoders = StudyEncoders(self.storage)

    @cached_property
    def shortlist(self) -> list[str]:
        return shortlist(self.study, self.dataset, self.storage, self.encoders.find, bool(cluster_address()))

    @cached_property
    def space(self) -> Space:
        """With only the first of the shortlist, so that nothing waits for the larger downloads."""
        return Space.of_dataset(
            self.study, self.dataset, self.encoders.find, self.shortlist[:1], self.earlier
        )

    def with_larger_encoders(self, folder: StudyFolder) -> tuple[StudyFolder, Space]:
        """Fetches the rest of the shortlist. The search can do without any of them. Needs the lease."""
        ready = self.shortlist[:1]
        for name in self.shortlist[1:]:
            try:
                pin_encoder(folder, self.encoders.find(name))
                ready.append(name)
            except InputError as error:
                say(f"Going on without {name}. {error}", stderr=True)
        if len(ready) < 2:
            return folder, self.space
        space = Space.of_dataset(self.study, self.dataset, self.encoders.find, ready, self.earlier)
        return set_up(self.storage, self.study, self.dataset, space.dimensions, ready, plugins=self.plugins)[
            0
        ], space

    @contextmanager
    def opened(self, encoders: list[Pretrained], searching: bool) -> Iterator[tuple[StudyFolder, Lease]]:
        with Lease(self.storage, timed=searching, started=self.started) as lease:
            space = self.space.dimensions if searching else None
            folder, changes = set_up(
                self.storage, self.study, self.dataset, space, self.shortlist[:1], self.earlier, self.plugins
            )
            for name, data in self.dataset.tasks.items():
                for note in row_notes(describe_rows(data)):
                    say(f"{name}: {note}", stderr=True)
            for change in changes:
                say(f"Changed since the last run: {change}", stderr=True)
            for encoder in encoders:
                pin_encoder(folder, encoder)
            yield folder, lease


def train_one(plan: Plan) -> dict[str, Any]:
    from tunesemble.core.hardware import best_device
    from tunesemble.core.training.trial import run_trial

    rows = {name: len(data.train) for name, data in plan.dataset.tasks.items()}
    searched = (plan.study.dimensions or {}).get("encoder")
    encoders = searched.values if isinstance(searched, Choices) else plan.shortlist
    spec = ModelSpec.of(fixed_recipe(plan.study, rows, encoders), plan.tasks, plan.encoders.find)
    rungs = plan.study.search.checkpoints
    with (
        plan.opened([plan.encoders.find(spec.recipe.encoder)], searching=False) as (folder, _),
        StatusLine() as line,
    ):
        trials = folder.trials()
        same = [
            t.number
            for t in trials
            if not t.outcome and (t.proposal.origin, t.spec, t.proposal.rungs) == ("manual", spec, rungs)
        ]
        trial_number = same[0] if same else next_number(trials)
        if not same:
            chosen = {
                key: value
                for key, value in spec.recipe.flat().items()
                if key in plan.study.recipe and key != "encoder"
            }
            folder.add_trial(
                Proposal(number=trial_number, origin="manual", chosen=chosen, spec=spec, rungs=rungs)
            )
        scores = ""

        def report(progress: float) -> None:
            line.show(f"trained {progress:.0%}{scores}", scores)

        for checkpoint in run_trial(folder, trial_number, best_device(), report=report):
            scores = "".join(f", {task} {number(score)}" for task, score in checkpoint.scores.items())
            report(checkpoint.progress)
        enforce_budget(folder, lambda: needed_checkpoints(folder))
        trial = folder.trial(trial_number)
    if trial.outcome and trial.state == "failed":
        raise RunError(f"Training failed: {trial.outcome.reason}")
    curve = [
        {"step": c.step, "progress": c.progress, "dev": c.scores, "train_loss": c.train_losses}
        for c in trial.checkpoints
    ]
    return {"dev": best_scores(trial), "trial": trial_number, "curve": curve}


def _fit_first_heads(folder: StudyFolder, space: Space, budget_end: float) -> None:
    """Here and with every core, so that there is a model to export before a worker could have started."""
    from tunesemble.search.proposer import Proposer

    proposal = None if folder.trials() or cluster_address() else Proposer(space).next([])
    if proposal is None or proposal.origin != "baseline":
        return
    import torch

    from tunesemble.core.hardware import best_device
    from tunesemble.core.training.trial import run_trial

    folder.add_trial(proposal)
    device = torch.device("cpu") if folder.study.resources.gpus_per_trial == 0 else best_device()
    for checkpoint in run_trial(folder, proposal.number, device, budget_end):
        scores = ", ".join(f"{task} {number(score)}" for task, score in checkpoint.scores.items())
        say(f"A first model can be exported: heads on the frozen encoder. On dev: {scores}.", stderr=True)
    torch.cuda.empty_cache()  # Trials share the card with this process.


@contextmanager
def _searched(plan: Plan) -> Iterator[StudyFolder]:
    from tunesemble.search.proposer import has_work, resumable

    space = plan.space
    with (
        plan.opened(space.encoders(), searching=True) as (folder, lease),
        Tracker(folder) as tracker,
        ExitStack() as ray,
    ):
        budget_end = plan.started + (plan.study.search.time or math.inf) - lease.spent_before
        # Ray starts while the first heads are fitted.
        driver = ray.enter_context(Driver()) if has_work(folder, space, budget_end) else None
        _fit_first_heads(folder, space, budget_end)
        folder, space = plan.with_larger_encoders(folder)
        for note in inheritance_notes(space):
            say(note, stderr=True)
        with StatusLine() as line:
            progress = SearchProgress(folder, line, space.planned_trials(), budget_end)

            def watch() -> None:
                lease.confirm()
                update_job_record(progress=progress.update())
                tracker.start()  # Only now, so that importing MLflow delays no trial.
                enforce_budget(folder, lambda: needed_checkpoints(folder))

            if has_work(folder, space, budget_end):
                run_search(folder, budget_end, watch, driver)
            ray.close()
            watch()
        if paused := list(map(folder.trial, resumable(folder.trials()))):
            stops = ", ".join(f"trial {trial.number} at {trial.progress:.0%}" for trial in paused)
            say(f"Time ran out with {stops}. Raise search.time and run again to go on.", stderr=True)
        elif is_late(folder, folder.trials(), budget_end):
            say("The time budget is spent. Raise search.time and run again to go on.", stderr=True)
        yield folder


def search_only(plan: Plan) -> dict[str, Any]:
    with _searched(plan) as folder:
        refuse_empty(folder)
    return study_status(folder)


def run_all(plan: Plan, holdout: bool) -> dict[str, Any]:
    with _searched(plan) as folder:
        return export_and_score(folder, freeze_ensemble(folder, folder.study.ensemble), holdout)
