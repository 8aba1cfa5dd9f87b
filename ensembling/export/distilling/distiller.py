"""Makes the candidates for the one model, and the chosen one's weights."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, Literal

import numpy as np
import pandas as pd
from safetensors.torch import save

from tunesemble.core.config.recipe import flatten
from tunesemble.core.config.recipe_rules import refuse_unknown_tasks
from tunesemble.core.config.study_file import Changes, parse_changes
from tunesemble.core.data.seen import NOTHING, Record, record_of
from tunesemble.core.errors import Diverged, InputError, RunError
from tunesemble.core.models.pretrained import find_export
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import kept_checkpoints
from tunesemble.core.store.stored_model import StoredModel
from tunesemble.core.training.retraining import with_dev
from tunesemble.ensembling.export.distilling.judging import Candidate, Judge, Shares
from tunesemble.ensembling.export.distilling.soups import average, best_soup, has_form, rounded, single
from tunesemble.ensembling.export.distilling.student import (
    as_teacher,
    before_dev,
    student_spec,
    train_student,
)
from tunesemble.ensembling.export.distilling.texts import student_rows, without
from tunesemble.ensembling.export.seen_rows import (
    held_out_by,
    inherited_by,
    seen_by_export,
)
from tunesemble.ensembling.export.serving import Export
from tunesemble.ensembling.learning_dev import members_to_retrain

# Unless its loss is lower by this share, the ensemble has too little to teach.
LEAST_TO_TEACH = 0.01
# A student's last weights are noisy, and a point on the way to them is usually better.
REACHES = (1.0, 0.75, 0.5, 0.25)


@dataclass(frozen=True)
class Request:
    # From `recipe_changes`.
    recipe: Mapping[str, Any] = field(default_factory=dict)
    # Whether the result must be a student. With False, none is trained.
    student: bool | None = None
    unlabelled: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    holdout: bool = True


def recipe_changes(folder: StudyFolder, export: Export, changes: Changes) -> dict[str, Any]:
    """Checked, by dotted key. `tasks` is always there."""
    values: dict[str, Any] = {"tasks": list(export.tasks)}
    for key, value in parse_changes(changes).items():
        if not key.startswith("recipe."):
            raise InputError(
                f"--set {key}: only the student's recipe can be changed here, as in recipe.epochs=5."
            )
        values |= flatten({key.removeprefix("recipe."): value})
    recipe = folder.study.fixed.with_values(values)
    refuse_unknown_tasks(recipe.tasks or (), export.tasks, "recipe.tasks")
    if "epochs" in values and not recipe.epochs:
        raise InputError("A student needs training steps. Set recipe.epochs above 0, or pass --no-student.")
    start = find_export(recipe.encoder)
    if start and not np.isin(seen_by_export(start), inherited_by(folder)).all():
        raise InputError(
            f"A student cannot start from {recipe.encoder}: it may have seen this study's dev and holdout "
            "rows. Only an export that the study itself started from will do."
        )
    tasks = [name for name in export.tasks if recipe.tasks is None or name in recipe.tasks]
    return {key: value for key, value in recipe.flat().items() if key in values} | {"tasks": tasks}


class Distiller:
    def __init__(
        self, folder: StudyFolder, export: Export, request: Request, report: Callable[[str], None]
    ) -> None:
        self.folder, self.export, self.request, self.report = folder, export, request, report
        self.tasks: list[str] = request.recipe.get("tasks") or list(export.tasks)
        self.judge = Judge(folder, self.tasks)
        self.notes: list[str] = []
        self.unlabelled = {}
        for name, given in request.unlabelled.items():
            self.unlabelled[name] = without(self.held_out, given).drop(columns="group")
            if left_out := len(given) - len(self.unlabelled[name]):
                self.notes.append(
                    f"{name}: {left_out:,} of the {len(given):,} unlabelled rows are left out, as repeats or "
                    "as too near to a dev, holdout or test row."
                )

    @cached_property
    def held_out(self) -> Record:
        return held_out_by(self.folder)

    def candidates(self) -> list[Candidate]:
        """The simplest first."""
        suited = [
            checkpoint
            for trial in self.folder.trials()
            if has_form(trial.spec, self.request.recipe)
            for checkpoint in kept_checkpoints([trial])
            if checkpoint.scores.keys() >= set(self.tasks)
        ]
        ranked = self.judge.ranked(suited)
        found = [single(self.judge, ranked[0])] if ranked else []
        soup = best_soup(self.judge, ranked, self.report)
        if soup and soup.shares != found[0].shares:
            found.append(soup)
        if self.request.student is False:
            if not found:
                raise InputError("No checkpoint has all those tasks in that form, so only a student will do.")
            return found
        teacher = as_teacher(before_dev(self.folder, self.export))
        is_asked_for = self.request.student or self.unlabelled or self.request.recipe.keys() - {"tasks"}
        if found and not is_asked_for and not self._has_more_to_teach(teacher, found):
            self.notes.append("No student was trained: on dev the ensemble has next to nothing to teach.")
            return found
        try:
            return [*found, self._student(teacher, soup.shares if soup else [])]
        except Diverged:
            failure = "The student's training diverged. Lower recipe.learning_rate."
            if self.request.student or not found:
                raise RunError(failure) from None
            self.notes.append(failure)
            return found

    def _has_more_to_teach(self, teacher: Export, found: list[Candidate]) -> bool:
        made = {name: teacher.committee(name).predict(rows) for name, rows in self.judge.dev.items()}
        return self.judge.loss(made) < self.judge.choose(found).loss - LEAST_TO_TEACH

    def _texts(self, *splits: Literal["train", "dev"]) -> dict[str, pd.DataFrame]:
        return {
            name: student_rows(
                pd.concat(self.folder.examples(name, split) for split in splits),
                self.unlabelled.get(name),
                self.held_out,
                self.request.recipe.get("seed", 0),
            )
            for name in self.tasks
        }

    def _student(self, teacher: Export, start: Shares) -> Candidate:
        texts = self._texts("train")
        counts = {name: len(rows) for name, rows in texts.items()}
        spec = student_spec(self.folder, teacher, start, counts, self.request.recipe)
        weights_at = train_student(self.folder, teacher, spec, start, texts, self.report)

        def at(reach: float) -> Candidate:
            weights = weights_at(reach)
            made = self.judge.predict(spec, weights)
            if not np.isfinite(loss := self.judge.loss(made)):
                raise Diverged
            return Candidate("student", spec, start, made, loss, weights, reach)

        return min(map(at, REACHES if start else [1.0]), key=lambda each: each.loss)

    def seen_besides_study(self, chosen: Candidate) -> Record:
        used = [rows for rows in self.unlabelled.values() if len(rows) and chosen.method == "student"]
        return record_of(used, has_groups=False) if used else NOTHING

    def weights(self, chosen: Candidate) -> bytes:
        return save(chosen.weights) if chosen.weights else self._mixed(chosen.shares)

    def _mixed(self, shares: Shares) -> bytes:
        if len(shares) == 1:
            return StoredModel.of_checkpoint(self.folder, shares[0][0]).read_weights()
        return save(rounded(average(self.folder, shares)))

    def weights_with_dev(self, chosen: Candidate) -> bytes | None:
        """The same model made again from what has learnt dev. None where the export's rules say no."""
        if chosen.method == "student" and self._share_with_dev() < 0.5:
            return None
        names = members_to_retrain(self.folder, self.folder.study.ensemble, chosen.shares)
        if names:
            self.report("learning the dev rows")
        retrained = with_dev(self.folder, [each for each, _ in chosen.shares if each.name in names])
        shares = [(retrained.get(each.name, each), share) for each, share in chosen.shares]
        if chosen.method != "student":
            return self._mixed(shares) if retrained else None
        assert isinstance(chosen.spec, ModelSpec)
        teacher, texts = as_teacher(self.export), self._texts("train", "dev")
        with suppress(Diverged):
            return save(
                train_student(self.folder, teacher, chosen.spec, shares, texts, self.report)(chosen.reach)
            )
        return None

    def _share_with_dev(self) -> float:
        """Of the export's weight. Below a half, that is not worth a second student's time."""
        manifest = self.export.manifest
        return fmean(
            np.isin(manifest["tasks"][name]["members"], manifest.get("with_dev", []))
            @ np.array(self.export.ensembles[name].weights)
            for name in self.tasks
        )
