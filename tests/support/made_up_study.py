"""Study folders with invented trials, so that the page can be tested on what would take hours to train."""

import numpy as np
import pandas as pd

from tunesemble.core.config.architecture import BertArchitecture
from tunesemble.core.config.recipe_rules import resolve
from tunesemble.core.config.study_file import load_study
from tunesemble.core.data.dataset import prepare
from tunesemble.core.metrics import METRICS
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.store.folder import checkpoint_file
from tunesemble.core.store.folder_setup import set_up
from tunesemble.core.store.openings import Opening, TaskScores, record_opening
from tunesemble.core.store.predictions import write_predictions
from tunesemble.core.store.records import Checkpoint, Outcome, Proposal, next_number
from tunesemble.core.store.storage import Storage
from tunesemble.ensembling.export.baselines import find_baselines
from tunesemble.ensembling.scores import compared, scored
from tunesemble.ensembling.selection import freeze_ensemble
from tunesemble.reports.summary import SUMMARY, summarise

ARCHITECTURE = BertArchitecture(
    vocabulary=50,
    width=32,
    layers=2,
    heads=2,
    inner_width=64,
    max_length=64,
    segments=2,
    norm_epsilon=1e-12,
    pooler=True,
)
SPACE = {
    "learning_rate": {"low": 1e-5, "high": 1e-3, "log": True},
    "dropout": [0.0, 0.1, 0.2],
    "pooling": ["first", "mean"],
}


def table(labels, rows=400, text="row"):
    labels = [labels[row % len(labels)] for row in range(rows)]
    return pd.DataFrame({"text": [f"{text} {row}" for row in range(rows)], "label": labels})


def task(train, **keys):
    kind = "regression" if train["label"].dtype == float else "classification"
    return {"kind": kind, "text": "text", "label": "label", "train": train, **keys}


def start(location, tasks=None, **sections):
    tasks = tasks or {
        "topic": task(table(["a", "b", "c"])),
        "score": task(table([0.5, 1.0, 2.5, 4.0], text="pair")),
    }
    study, frames = load_study({"tasks": tasks, "space": SPACE, **sections})
    return set_up(Storage(location), study, prepare(study.tasks, study.split, frames), study.dimensions)[0]


def random_recipes(count, seed=0):
    random = np.random.default_rng(seed)
    return [
        {
            "learning_rate": 10 ** random.uniform(-5, -3),
            "dropout": float(random.choice(SPACE["dropout"])),
            "pooling": str(random.choice(SPACE["pooling"])),
        }
        for _ in range(count)
    ]


def predict(task, labels, skill, random):
    """A `skill` of 0 guesses, and one of 5 is nearly always right."""
    if not task.classes:
        return (skill * labels + random.normal(task.mean, 2 * task.std, len(labels))) / (skill + 1)
    odds = np.exp(random.normal(size=(len(labels), len(task.classes))))
    odds[np.arange(len(labels)), labels] *= np.exp(skill)
    return (odds / odds.sum(1, keepdims=True)).astype(np.float32)


def add_trials(folder, recipes, skill=lambda recipe: 2.0, state="complete", steps=(1,), created=0.0):
    first = next_number(folder.trials())
    devs = {name: folder.examples(name, "dev") for name in folder.tasks}
    for number, chosen in enumerate(recipes, first):
        random = np.random.default_rng(number)
        recipe = resolve(folder.study.fixed.with_values(chosen), folder.tasks, ARCHITECTURE)
        trained = tuple(folder.tasks[name] for name in recipe.tasks)
        spec = ModelSpec(recipe=recipe, architecture=ARCHITECTURE, tasks=trained, tokenizer="none")
        folder.add_trial(
            Proposal(number=number, origin="sampled", chosen=chosen, spec=spec, rungs=len(steps) or 1)
        )
        for progress in steps:
            labels = {each: devs[each.name]["label"].to_numpy() for each in trained}
            values = {each: predict(each, labels[each], progress * skill(chosen), random) for each in trained}
            checkpoint = Checkpoint(
                trial=number,
                step=round(100 * progress),
                rung=progress,
                progress=progress,
                scores={
                    each.name: METRICS[each.metric].score(values[each], labels[each]) for each in trained
                },
                train_losses={},
                train_seconds=30,
                row_seconds={each.name: 0.001 for each in trained},
                weights_sha256=f"{number}-{progress}",
                weights_bytes=1_000_000,
                created=created + number + progress,
            )
            for each in trained:
                write_predictions(folder, checkpoint, each.name, devs[each.name]["key"], values[each])
            folder.storage.write(checkpoint_file(checkpoint, "safetensors"), b"")
            folder.storage.write_json(checkpoint_file(checkpoint, "json"), checkpoint.model_dump())
        if state != "unfinished":
            folder.end_trial(number, Outcome(state=state, reason="out of <memory>" * (state == "failed")))
    return folder


def freeze(folder, **settings):
    return freeze_ensemble(folder, folder.study.ensemble.model_copy(update=settings))


def finish(folder, skill=3.0, baseline_skill=None, **settings):
    """Chooses an ensemble and invents an opening in which it has this skill. Baselines default to half."""
    selection, scores, random = freeze(folder, **settings), {}, np.random.default_rng(0)
    baselines, skills = find_baselines(folder, selection), (skill, baseline_skill or skill / 2)
    for name in selection.tasks:
        if folder.manifest["data"][name]["rows"]["holdout"]:
            known = folder.tasks[name]
            rows = folder.storage.read_table(f"sealed/{folder.place(name)}-holdout.parquet")
            ours, theirs = (predict(known, rows["label"].to_numpy(), s, random) for s in skills)
            comparisons = dict.fromkeys(baselines[name], compared(known, ours, theirs, rows))
            scores[name] = TaskScores(holdout=scored(known, ours, rows), baselines=comparisons)
    if scores:
        record_opening(folder.storage, Opening(digest=selection.digest, created=1, tasks=scores))
    folder.storage.write_json(SUMMARY, summarise(folder, selection, baselines, scores).to_dict())
    return folder


# Markup, TeX, a formula and scripts that the plotting library has no font for.
AWKWARD = ["<script>document.title='x'</script>", "$\\bad{$ & `co`", "=1+1", "好评 عربى", "-1"]


def awkward_study(location):
    tasks = {
        "</h3><i>$\\x$ 好/#?%": task(table(AWKWARD, text='=A1<img src="x"> ' + "long" * 200), missing=[]),
        "@score": task(table([0.5, 1.0, 4.0], text="+1")),
        "third": task(table(["a", "b"], text="third")),
    }
    folder = start(location, tasks, name="<b>study</b>")
    subsets = [list(tasks), list(tasks)[:2], list(tasks)[1:], list(tasks)[1:2]]
    add_trials(folder, [{"tasks": subsets[n % 4], "learning_rate": 1e-4 * (1 + n % 3)} for n in range(6)])
    return finish(add_trials(folder, [{}], state="failed", steps=()))
