"""Every recipe key changes what is learnt where the rules say so, and nowhere else."""

from functools import cache
from itertools import product
from typing import get_args

import pytest
import torch
from support.encoder_families import make_family
from support.training import make_spec, make_trainer, run, tasks_and_examples

from tunesemble.core.config.recipe import Recipe, flatten, nest
from tunesemble.core.config.recipe_rules import (
    CONDITIONS,
    default_rate,
    dependency_order,
    effective,
    unmet_need,
)
from tunesemble.core.errors import InputError
from tunesemble.core.models.adapters import ADAPTERS
from tunesemble.core.models.heads import SCALINGS
from tunesemble.core.training.sampling import SCHEMES
from tunesemble.core.training.schedules import SCHEDULES
from tunesemble.core.training.surgery import SURGERIES
from tunesemble.core.training.task_weights import WEIGHTINGS

COSINE = {"pairs": "cosine"}
EMBEDDING = COSINE | {"cosine.loss": "embedding"}
SMART, BREGMAN, FROZEN = {"smart.lambda": 1}, {"bregman.ratio": 1}, {"frozen": True}
TOPIC, MATCH, SCORE = ({"tasks": [name]} for name in ("topic", "match", "score"))
BOTTLENECK, PAL = {"adapter": "bottleneck"}, {"adapter": "pal", "adapter_size": 12}
# key -> (values that differ from the default and from each other, recipes to try them in)
CHANGES = {
    "tasks": ([["topic", "score"]], [{}]),
    "seed": ([1], [{}]),
    "precision": (["bfloat16", "float16"], [{}]),
    "max_length": ([8], [{}]),
    "frozen": ([True], [{}]),
    "frozen_layers": ([0.1, 1], [{}, FROZEN]),
    "pooling": (["mean", "pooler"], [{}]),
    "pairs": (["concat", "siamese", "cosine"], [{}, TOPIC]),
    "loss_scaling": (
        ["none", "stretch", "sigmoid", "shift", "labels_signed"],
        [COSINE | {"precision": "auto"}, {}, EMBEDDING, COSINE | MATCH],
    ),
    "cosine.loss": (["embedding"], [COSINE | MATCH, COSINE | SCORE, {}, COSINE | TOPIC]),
    "cosine.margin": ([0.999], [EMBEDDING | MATCH, EMBEDDING | SCORE, COSINE, {"cosine.loss": "embedding"}]),
    "adapter": (["bottleneck", "pal"], [{}]),
    "adapter_size": ([24], [BOTTLENECK, PAL, {}]),
    "epochs": ([2, 0.5], [{}]),
    "batch_size": ([6], [{}]),
    "max_rows": ([8], [{}]),
    "sampling": (["sequential", "proportional", "annealed"], [{}, TOPIC, {"surgery": "pcgrad"}]),
    "surgery": (["gem", "pcgrad"], [{}]),
    "task_weights.score": ([2], [{"precision": "auto"}, {"surgery": "pcgrad"}, SCORE, TOPIC, FROZEN | PAL]),
    "task_weighting": (
        ["dynamic"],
        [{"max_rows": None, "batch_size": 4, "tasks": ["match", "score"], "epochs": 2}],
    ),
    "class_weights": (["balanced"], [TOPIC, EMBEDDING | MATCH, SCORE]),
    "label_smoothing": ([0.1], [TOPIC, COSINE | MATCH, EMBEDDING | MATCH, SCORE]),
    "learning_rate": ([2e-3], [{}]),
    "schedule": (["constant", "plateau"], [{}]),
    "warmup": ([0.5], [{}, {"schedule": "constant"}, {"schedule": "plateau"}]),
    "layer_decay": ([0.5], [{}, FROZEN, FROZEN | PAL]),
    "weight_decay": ([1], [{}, FROZEN]),
    "dropout": ([0, 0.3], [{}, COSINE | SCORE, FROZEN | COSINE | PAL, FROZEN | COSINE | SCORE | PAL]),
    "clip": ([0.01, None], [{}]),
    "smart.lambda": ([1, 3], [{"precision": "auto"}, FROZEN | {"smart.epsilon": 0.05}]),
    "smart.epsilon": ([3e-4, 2e-3, 1e-2], [SMART | {"precision": "auto"}, {}]),
    "smart.steps": ([2], [SMART, {}]),
    "smart.eta": ([2e-3], [SMART, {}]),
    "bregman.ratio": ([0.1, 1], [{"precision": "auto"}, FROZEN]),
    "bregman.form": (["euclidean", "kl"], [BREGMAN, {}]),
    "bregman.beta": ([0.5], [BREGMAN, BREGMAN | {"bregman.form": "euclidean"}, {}]),
    "perturbation.lambda": ([1, 3], [{}, FROZEN]),
    "perturbation.epsilon": ([1e-3], [{"perturbation.lambda": 1, "precision": "auto"}, {}]),
}
# Six steps, two of each task.
SHORT = {"max_rows": 16, "sampling": "round_robin"}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("bert"), "bert")


@cache
def _learnt(encoder, recipe_json):
    recipe = Recipe.model_validate_json(recipe_json)
    return run(make_trainer(encoder, recipe.flat()), history=[0.5, 0.4])


def learnt(encoder, values):
    return _learnt(encoder, make_spec(encoder, SHORT | values).recipe.model_dump_json())


def differ(first, second):
    """By more than rounding: a step moves a weight by about 1e-3."""
    return first.shape != second.shape or (first - second).abs().mean() > 1e-8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "context"),
    [(key, context) for key, (_, contexts) in CHANGES.items() for context in contexts],
    ids=str,
)
def test_a_key_changes_the_weights_exactly_when_its_condition_holds(bert, key, context):
    need = unmet_need(key, make_spec(bert, context).recipe, tasks_and_examples()[0])
    results = [learnt(bert, context)]
    for value in CHANGES[key][0][: 1 if need else None]:
        weights = learnt(bert, context | {key: value})
        if need:
            assert torch.equal(weights, results[0])
        else:
            assert all(differ(weights, other) for other in results), value
        results.append(weights)


@pytest.mark.slow
def test_the_encoder_changes_the_weights(bert, tmp_path):
    assert differ(learnt(bert, {}), learnt(make_family(tmp_path, "distilbert"), {}))


def test_every_key_and_both_sides_of_every_condition_are_tried(bert):
    # A study folder caches fitted heads, so test_fitted_heads.py tries `head_init`.
    # `head` and `options` need a plugin, so test_plugins.py tries those.
    assert {*CHANGES, "encoder", "head_init", "head"} == {*Recipe().flat(), "task_weights.score"}
    tasks = tasks_and_examples()[0]
    idle = {
        key.removesuffix(".score")
        for key, (_, contexts) in CHANGES.items()
        if any(unmet_need(key, make_spec(bert, context).recipe, tasks) for context in contexts)
    }
    refused = {"surgery", "task_weighting"}
    assert set(CONDITIONS) - idle == refused | {"head_init", "head", "options"}


# The other keys are sampled before any that has a condition, so no order could be wrong for them.
@pytest.mark.parametrize("key", [key for key in CHANGES if dependency_order(key) >= 0])
def test_no_condition_reads_a_key_that_is_sampled_after_it(key):
    tasks, contexts = tasks_and_examples()[0], [c for _, contexts in CHANGES.values() for c in contexts]
    earlier = [other for other in CHANGES if dependency_order(other) <= dependency_order(key)]
    for context, value in product(contexts, CHANGES[key][0]):
        before, after = (Recipe().with_values(context | change) for change in ({}, {key: value}))
        assert all(unmet_need(k, before, tasks) == unmet_need(k, after, tasks) for k in earlier)


@pytest.mark.parametrize(
    ("key", "table"),
    [
        ("adapter", ADAPTERS),
        ("loss_scaling", SCALINGS),
        ("sampling", SCHEMES),
        ("schedule", SCHEDULES),
        ("surgery", SURGERIES),
        ("task_weighting", WEIGHTINGS),
    ],
)
def test_every_choice_has_its_table_entry(key, table):
    assert set(get_args(Recipe.model_fields[key].annotation)) == set(table)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"tasks": ["topics"]}, "no task 'topics'. Did you mean 'topic'"),
        ({"task_weights.scores": 2}, "no task 'scores'"),
        (FROZEN | COSINE, "nothing to train"),
        (TOPIC | {"surgery": "gem"}, "surgery: gem needs two or more tasks"),
        (TOPIC | {"task_weighting": "dynamic"}, "dynamic needs two or more tasks"),
        (FROZEN | {"surgery": "pcgrad"}, "not frozen"),
        (FROZEN | PAL | {"surgery": "gem"}, "not frozen"),
        (FROZEN | {"task_weighting": "dynamic"}, "not frozen"),
        (PAL | {"adapter_size": 100}, "multiple of a PAL's 12"),
        ({"smart.lamda": 1}, "recipe.smart: unknown key 'lamda'. Did you mean 'lambda'"),
        ({"smart.epsilon": 0}, "recipe.smart.epsilon: .* greater than 0"),
        ({"learning_rate": float("nan")}, "recipe.learning_rate"),
        ({"tasks": []}, "recipe.tasks"),
    ],
)
def test_senseless_recipes_are_refused(bert, values, message):
    with pytest.raises(InputError, match=message):
        make_spec(bert, values)


def test_a_cosine_is_refused_for_three_classes(bert):
    spec = make_spec(bert, COSINE | MATCH)
    three = spec.tasks[0].model_copy(update={"classes": ("a", "b", "c")})
    with pytest.raises(InputError, match="3 classes of 'match'"):
        spec.of(spec.recipe, {"match": three})


def test_defaults_are_spelt_out_once_and_for_all(bert):
    spec = make_spec(bert, {"smart.epsilon": 0.02, "bregman.form": "kl", "adapter": "pal"})
    expected = {"smart.eta": 0.02, "bregman.beta": 0, "adapter_size": 204, "max_length": 66}
    assert {key: spec.recipe.flat()[key] for key in expected} == expected
    assert make_spec(bert, spec.recipe.flat()) == spec
    widths = (spec.architecture.model_copy(update={"width": width}) for width in (128, 768, 1024))
    assert [default_rate(architecture, frozen=False) for architecture in widths] == [3e-4, 5e-5, 2.5e-5]


def test_effective_keys_leave_out_the_idle_ones(bert):
    values = effective(make_spec(bert, SMART | TOPIC).recipe, tasks_and_examples()[0])
    assert values["smart.epsilon"] == 1e-3
    assert not {"pairs", "sampling", "bregman.beta", "task_weights.topic"} & set(values)


def test_dotted_keys_keep_the_dots_in_a_tasks_name():
    nested = {"task_weights": {"sts.v2": 2}, "smart": {"lambda": 1}, "seed": 3}
    assert flatten(nested) == {"task_weights.sts.v2": 2, "smart.lambda": 1, "seed": 3}
    assert nest(flatten(nested)) == nested
