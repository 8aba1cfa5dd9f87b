"""The space, the sampler and the pruner, on made-up learning curves."""

import math
import random
from collections import Counter
from functools import partialmethod
from itertools import count
from statistics import fmean, stdev

import pytest
from optuna.trial import TrialState

from tunesemble.core.config.recipe_rules import unmet_need
from tunesemble.core.config.study_file import load_study
from tunesemble.core.config.task import Task
from tunesemble.core.store.records import Checkpoint, Outcome, Proposal, Trial
from tunesemble.reports.status import over_seeds
from tunesemble.search.proposer import Proposer
from tunesemble.search.pruning import reason_to_prune
from tunesemble.search.sampler import Sampler
from tunesemble.search.space import Space

TASKS = {
    "topic": Task(
        name="topic",
        kind="classification",
        metric="accuracy",
        text=("a",),
        label="y",
        classes=("x", "y", "z"),
    ),
    "match": Task(
        name="match", kind="classification", metric="log_loss", text=("a", "b"), label="y", classes=("0", "1")
    ),
    "score": Task(name="score", kind="regression", metric="rmse", text=("a", "b"), label="y"),
}
CLOCK = count()


@pytest.fixture
def space_of(encoder):
    def build(tasks=TASKS, rows=None, **changes):
        sources = {
            name: {"kind": task.kind, "text": task.text, "label": "y", "train": "t"}
            for name, task in tasks.items()
        }
        study, _ = load_study(
            {"tasks": sources, "recipe": {"encoder": encoder}},
            {k.replace("__", "."): v for k, v in changes.items()} | {"search.baselines": False},
        )
        return Space(study, tasks, dict.fromkeys(tasks, 1000) | (rows or {}))

    return build


def ran(proposal, curve, state="complete", rungs=None):
    """`curve` has the scores by task at each checkpoint."""
    rungs = rungs or len(curve)
    checkpoints = [
        Checkpoint(
            trial=proposal.number,
            step=step,
            rung=step / rungs,
            progress=step / rungs,
            scores=scores,
            train_losses={},
            train_seconds=1,
            row_seconds={},
            weights_sha256="",
            weights_bytes=1,
            created=next(CLOCK),
        )
        for step, scores in enumerate(curve, 1)
    ]
    return Trial(proposal, checkpoints, Outcome(state=state) if state else None)


def proposal_of(space, number, **values):
    return Proposal(number=number, origin="sampled", spec=space.spec(values), rungs=2)


def search(space, score=lambda recipe, task: 0.5, trials=()):
    trials, proposer = list(trials), Proposer(space)
    while proposal := proposer.next(trials):
        trials.append(
            ran(
                proposal,
                [{task.name: score(proposal.spec.recipe, task.name) for task in proposal.spec.tasks}],
            )
        )
    return trials


def test_the_default_space_has_the_four_knobs_each_with_off(space_of):
    dimensions = space_of().dimensions
    assert {"smart.epsilon", "learning_rate", "pairs", "tasks"} <= set(dimensions)
    assert 0 in dimensions["smart.lambda"] and 0 in dimensions["bregman.ratio"]
    assert "none" in dimensions["loss_scaling"] and 1 in dimensions["task_weights.score"]


def test_a_fixed_key_leaves_the_default_space_with_those_that_depend_on_it(space_of):
    dimensions = space_of(recipe__smart__lambda=0, recipe__pairs="cross").dimensions
    assert not {"smart.lambda", "smart.epsilon", "pairs", "loss_scaling"} & set(dimensions)
    alone = space_of({"topic": TASKS["topic"]}).dimensions
    assert not {"pairs", "loss_scaling", "task_weights.topic"} & set(alone)


def test_the_first_recipes_are_the_default_then_each_task_alone(space_of):
    space = space_of()
    assert [values["tasks"] for _, values in space.listed()] == [list(TASKS), *([name] for name in TASKS)]
    assert "class_weights" not in space.dimensions


@pytest.mark.parametrize(
    ("fewest_rows", "changes", "epochs"),
    [
        (3200, {}, 2),
        (3100, {}, 3),
        (3200, {"recipe.max_rows": 1100}, 6),
        (3200, {"recipe.batch_size": 64}, 4),
        (4800, {"recipe.epochs": 5}, 5),
    ],
)
def test_the_first_recipes_are_short_where_every_task_has_ample_rows(space_of, fewest_rows, changes, epochs):
    space = space_of(rows={"topic": 10**4, "match": 10**4, "score": fewest_rows}, **changes)
    assert [space.recipe(values).epochs for _, values in space.listed()] == [epochs] * 4


def test_proposals_stay_near_the_best_trial_before_tpe_has_learnt_anything(space_of):
    def share_like_the_best(sampler):
        sizes = list(range(1, 41))
        space = space_of({"topic": TASKS["topic"]}, space={"batch_size": sizes}, search__sampler=sampler)
        trials = [
            ran(proposal_of(space, size, batch_size=size), [{"topic": size == 7}]) for size in (6, 7, 8)
        ]
        proposed = [next(Sampler(space).candidates(trials, "topic", number)) for number in range(100)]
        return proposed.count({"batch_size": 7}) / len(proposed)

    assert share_like_the_best("random") < 0.1 and 0.6 < share_like_the_best("tpe") < 0.9


def test_macro_f1_brings_balanced_classes_into_the_search(space_of):
    space = space_of({"topic": TASKS["topic"].model_copy(update={"metric": "macro_f1"})})
    assert [values["class_weights"] for _, values in space.listed()] == ["none", "balanced", "none"]


def test_proposals_start_plain_take_turns_and_set_only_keys_that_matter(space_of):
    space = space_of(search__trials=40)
    trials = search(space)
    assert len(trials) == 40
    assert trials[0].spec.recipe == space.spec({}).recipe
    sampled = [trial for trial in trials if trial.proposal.origin == "sampled"]
    assert [trial.proposal.turn for trial in sampled[:8]] == [None, "topic", "match", "score"] * 2
    for trial in sampled:
        recipe, turn = trial.spec.recipe, trial.proposal.turn
        assert set(recipe.tasks) >= ({turn} if turn else set(TASKS))
        assert set(trial.proposal.chosen) == {
            key for key in space.dimensions if not unmet_need(key, recipe, TASKS)
        }
    assert {"smart.epsilon", "loss_scaling"} <= {key for trial in sampled for key in trial.proposal.chosen}
    assert len({trial.spec.recipe.seed for trial in trials}) == 40


def test_a_resumed_search_proposes_what_an_unbroken_one_would(space_of):
    def score(recipe, task):
        return recipe.learning_rate

    whole = search(space_of(search__trials=14), score)
    resumed = search(space_of(search__trials=14), score, whole[:9])
    assert [trial.spec for trial in resumed] == [trial.spec for trial in whole]
    assert (
        search(space_of(search__trials=14, search__seed=1), score)[-1].proposal.chosen
        != whole[-1].proposal.chosen
    )


@pytest.mark.parametrize(("task", "sign"), [("topic", -1), ("match", 1), ("score", 1)])
def test_tpe_closes_in_on_the_best_value_in_each_metrics_direction(space_of, task, sign):
    def distance(sampler):
        space = space_of(
            {task: TASKS[task]},
            space={"learning_rate": {"low": 1e-6, "high": 1, "log": True}},
            search={"trials": 30, "sampler": sampler},
        )
        trials = search(space, lambda recipe, _: sign * abs(math.log10(recipe.learning_rate) + 5))
        return fmean(abs(math.log10(trial.spec.recipe.learning_rate) + 5) for trial in trials[15:])

    assert distance("tpe") < 0.6 * distance("random")


def test_optuna_hears_best_scores_pruning_and_failures_of_the_trials_that_fit(space_of):
    space = space_of(space={"dropout": {"low": 0, "high": 0.3}, "tasks": [["score"], ["topic"]]})
    trials = [
        ran(proposal_of(space, 0, tasks=["score"]), [{"score": 0.4}, {"score": 0.9}]),
        ran(proposal_of(space, 1, tasks=["score"]), [{"score": 0.7}, {"score": 0.8}], "pruned", rungs=4),
        ran(proposal_of(space, 2, tasks=["score"]), [], "failed"),
        ran(proposal_of(space, 3, tasks=["score"], dropout=0.5), [{"score": 0.1}]),
        ran(proposal_of(space, 4, tasks=["topic"]), [{"topic": 0.1}]),
    ]
    heard = [
        (trial.state, trial.value, trial.intermediate_values)
        for trial in Sampler(space).history(trials, "score")
    ]
    assert heard == [
        (TrialState.COMPLETE, -0.4, {}),
        (TrialState.PRUNED, None, {50: -0.7}),
        (TrialState.FAIL, None, {}),
    ]


def test_the_turn_for_the_mean_averages_ranks_not_scores(space_of):
    space = space_of(space={"dropout": [0.1]})
    scores = [{"topic": 0.9, "match": 0.1, "score": 900.0}, {"topic": 0.8, "match": 0.2, "score": 1.0}]
    trials = [ran(proposal_of(space, number), [each]) for number, each in enumerate(scores)]
    assert [trial.value for trial in Sampler(space).history(trials, None)] == pytest.approx(
        [1.75 / 3, 1.25 / 3]
    )


def test_a_grid_skips_idle_keys_and_repeats_over_seeds(space_of):
    grid = {
        "smart.lambda": [0, 1],
        "smart.epsilon": [1e-3, 1e-2],
        "frozen": [False, True],
        "surgery": ["none", "gem"],
    }
    space = space_of(space=grid, search={"sampler": "grid", "seeds": 3})
    trials = search(space, lambda recipe, _: recipe.seed**2)
    assert len(trials) == space.planned_trials() == 3 * 3 * 3  # Frozen with GEM means nothing.
    assert Counter(trial.spec.recipe.seed for trial in trials) == {0: 9, 1: 9, 2: 9}
    table = over_seeds(trials)
    assert [row["dev"]["topic"] for row in table] == [
        pytest.approx({"mean": 5 / 3, "std": stdev([0, 1, 4])})
    ] * 9
    assert not space.study.search.prunes


@pytest.mark.slow
def test_listed_recipes_run_first_and_a_spent_space_ends_the_search(space_of):
    space = space_of(
        space={"dropout": [0.1, 0.2]},
        recipe__seed=5,
        search={"recipes": [{"smart": {"lambda": 2}}], "trials": 9},
    )
    recipes = [trial.spec.recipe for trial in search(space)]
    assert recipes[0].smart.strength == 2
    assert sorted((recipe.dropout, recipe.seed) for recipe in recipes[1:]) == [(0.1, 5), (0.2, 5)]


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_a_recipe_gets_another_seed_only_once_all_have_been_tried(space_of, sampler):
    rates = [3e-4, 1e-3, 3e-3, 1e-2]
    space = space_of(
        {"topic": TASKS["topic"]}, space={"learning_rate": rates}, search={"trials": 5, "sampler": sampler}
    )
    recipes = [trial.spec.recipe for trial in search(space, lambda recipe, _: -recipe.learning_rate)]
    assert sorted(recipe.learning_rate for recipe in recipes[:4]) == rates
    assert len({recipe.seed for recipe in recipes}) == 5


def test_recipes_that_chance_misses_or_that_suit_another_turn_come_before_any_repeat(space_of, monkeypatch):
    monkeypatch.setattr(Sampler, "candidates", partialmethod(Sampler.candidates, tries=1))
    space = space_of(
        space={"tasks": [["topic"], ["score"]], "pairs": ["cross", "cosine"], "dropout": [0.0, 0.1, 0.2]},
        search__trials=9,  # `pairs` has no effect on the topic task, so there are 3 + 6 recipes.
    )
    assert len({str(trial.proposal.chosen) for trial in search(space)}) == 9


def field(space, *scores):
    return [
        ran(proposal_of(space, number, tasks=list(each)), [each], None, rungs=2)
        for number, each in enumerate(scores)
    ]


def test_a_trial_that_leads_one_task_survives_and_one_that_leads_none_does_not(space_of):
    rivals = [{"topic": 0.6 + n / 100, "score": 1.0 + n} for n in range(4)]
    for last, pruned in (
        ({"topic": 0.1, "score": 0.5}, False),
        ({"topic": 0.9, "score": 9.0}, False),
        ({"topic": 0.1, "score": 9.0}, True),
    ):
        trials = field(space_of(), *rivals, last)
        assert bool(reason_to_prune(trials[-1], trials)) == pruned
    assert (
        reason_to_prune(trials[-1], trials)
        == "at 50% of its steps: place 5 of 5 for topic, place 5 of 5 for score"
    )


def test_pruning_needs_enough_earlier_rivals_on_that_task_and_waits_for_warm_up(space_of):
    space = space_of()
    trials = field(
        space, {"topic": 0.9}, {"topic": 0.9}, {"score": 1}, {"topic": 0.1}, {"topic": 0.9}, {"topic": 0.0}
    )
    assert reason_to_prune(trials[3], trials) is None
    assert reason_to_prune(trials[5], trials)
    warming = ran(proposal_of(space, 6, tasks=["topic"], warmup=0.6), [{"topic": 0.0}], None, rungs=2)
    assert reason_to_prune(warming, [*trials, warming]) is None


@pytest.mark.parametrize("tasks", [1, 3, 10])
def test_about_half_of_the_trials_pass_however_many_tasks_there_are(space_of, tasks):
    generator, names = random.Random(0), [f"t{number}" for number in range(tasks)]
    space = space_of({name: TASKS["topic"].model_copy(update={"name": name}) for name in names}, space={})
    trials = field(space, *({name: generator.random() for name in names} for _ in range(150)))
    assert fmean(reason_to_prune(trial, trials) is None for trial in trials[50:]) == pytest.approx(
        0.5, abs=0.15
    )


def test_a_long_history_keeps_its_best_and_its_latest(space_of):
    space = space_of({"topic": TASKS["topic"]}, space={"dropout": [0.1]})
    values, proposal = [7 * number % 400 for number in range(400)], proposal_of(space, 0)
    trials = [ran(proposal.model_copy(update={"number": n}), [{"topic": v}]) for n, v in enumerate(values)]
    heard = [trial.value for trial in Sampler(space).history(trials, "topic")]
    assert heard == sorted(values[:250], reverse=True)[:25] + values[250:]
    assert [trial.value for trial in Sampler(space).history(trials[:150], "topic")] == values[:150]
