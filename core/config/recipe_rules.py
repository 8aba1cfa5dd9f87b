"""How a recipe's keys bear on each other: defaults, keys without effect, and senseless combinations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tunesemble.core.config.architecture import Architecture, BertArchitecture
from tunesemble.core.config.recipe import LINEAR, Recipe
from tunesemble.core.config.task import Task
from tunesemble.core.config.user_units import default_options, is_cosine, refuse_unknown_units
from tunesemble.core.errors import InputError, nearest

PAL_HEADS = 12
# What a TF-IDF model's recipe has in place of an encoder.
TFIDF = "TF-IDF"
# The keys that bear on it, and on heads that are only fitted.
TFIDF_KEYS = ("encoder", "tasks", "epochs", "class_weights")
FITTING_KEYS = (*TFIDF_KEYS, "precision", "max_length", "max_rows", "pooling", "pairs")
COMPETITION = "two or more tasks and an encoder that is not frozen"


def default_rate(architecture: Architecture, frozen: bool) -> float:
    """3e-4 at width 128, halving with every 248 more: 1.5e-4 at 384, 5e-5 at 768 and 2.5e-5 at 1024."""
    return 1e-3 if frozen else float(f"{3e-4 * 0.5 ** ((min(architecture.width, 1536) - 128) / 248):.1e}")


def frozen_layer_count(recipe: Recipe, architecture: Architecture) -> int:
    """A share is rounded down, so a small one freezes only the embeddings."""
    given = recipe.frozen_layers
    return architecture.layers if recipe.frozen else int(given * architecture.layers if given < 1 else given)


def trained_tasks(recipe: Recipe, tasks: Mapping[str, Task]) -> list[Task]:
    return [task for name, task in tasks.items() if recipe.tasks is None or name in recipe.tasks]


def refuse_unknown_tasks(names: Iterable[str], tasks: Mapping[str, Task], where: str) -> None:
    for name in names:
        if name not in tasks:
            raise InputError(f"{where}: there is no task {name!r}. {nearest(name, tasks)}")


def resolve(recipe: Recipe, tasks: Mapping[str, Task], architecture: Architecture) -> Recipe:
    """The recipe as it is trained and recorded. Refuses a senseless one."""
    refuse_unknown_tasks((*(recipe.tasks or ()), *recipe.task_weights), tasks, "recipe")
    refuse_unknown_units(recipe)
    resolved = with_defaults(recipe, tasks, architecture)
    _refuse_nonsense(resolved, trained_tasks(recipe, tasks), architecture)
    return resolved


def with_defaults(recipe: Recipe, tasks: Mapping[str, Task], architecture: Architecture) -> Recipe:
    """Spells out the defaults that depend on the tasks, the encoder or other keys."""
    trained = trained_tasks(recipe, tasks)
    if not recipe.epochs:
        recipe = recipe.with_values({"frozen": True, "head_init": "fitted"})
    default_beta = 0.99 if recipe.bregman.form == "outputs" else 0.0
    return recipe.with_values(
        {
            "tasks": [task.name for task in trained],
            "max_length": min(recipe.max_length, architecture.max_length),
            "learning_rate": recipe.learning_rate or default_rate(architecture, recipe.frozen),
            "adapter_size": recipe.adapter_size or (204 if recipe.adapter == "pal" else 256),
            "smart.eta": recipe.smart.eta or recipe.smart.epsilon,
            "bregman.beta": default_beta if recipe.bregman.beta is None else recipe.bregman.beta,
            **{f"task_weights.{task.name}": recipe.task_weights.get(task.name, 1.0) for task in trained},
            **{f"options.{k}": v for k, v in (default_options(recipe, trained) | recipe.options).items()},
        }
    )


def tasks_compete(recipe: Recipe, trained: Sequence[Task]) -> bool:
    """Whether tasks share trainable weights. Heads and adapters, PALs included, belong to one task each."""
    return len(trained) > 1 and not recipe.frozen


def has_fitted_head(recipe: Recipe, task: Task) -> bool:
    return recipe.head_init == "fitted" and can_fit_head(recipe, task)


def pooling_of(task: Task, recipe: Recipe) -> str:
    """The first token sums a text up only once it has been trained to; the mean does so from the start."""
    if recipe.pooling != "auto":
        return recipe.pooling
    is_compared = task.is_pair and recipe.pairs in ("siamese", "cosine")
    return "mean" if recipe.frozen or is_compared or has_fitted_head(recipe, task) else "first"


def can_fit_head(recipe: Recipe, task: Task) -> bool:
    """A cosine has no weights, and an adapter starts at random, which changes the vectors.

    A pair as one sequence means little to an encoder until it is tuned, and a head fitted to that does harm.
    """
    is_cross = task.is_pair and recipe.pairs == "cross" and not recipe.frozen
    return (recipe.head, recipe.adapter) == (LINEAR, "none") and not is_cross and not is_cosine(recipe, task)


def _refuse_nonsense(recipe: Recipe, trained: list[Task], architecture: Architecture) -> None:
    if not recipe.epochs and not all(has_fitted_head(recipe, task) for task in trained):
        raise InputError(
            "recipe: epochs: 0 only fits linear heads, so it takes no adapter, no cosine and no other head."
        )
    for task in _cosine_tasks(recipe, trained):
        if len(task.classes) > 2 or task.kind == "multilabel":
            raise InputError(
                f"recipe: pairs: cosine gives one number, which cannot tell apart the "
                f"{len(task.classes)} classes of {task.name!r}. Use cross or concat."
            )
        if recipe.frozen and recipe.adapter == "none":
            raise InputError(
                f"recipe: frozen with pairs: cosine leaves nothing to train for {task.name!r}. "
                "Add an adapter, or use cross or concat."
            )
        unscaled = not task.classes and (recipe.loss_scaling, recipe.cosine.loss) == ("none", "standard")
        if unscaled and max(task.low - 1, -1 - task.high) > task.high - task.low:
            raise InputError(
                f"recipe: loss_scaling: none compares a cosine, from -1 to 1, with the labels of "
                f"{task.name!r}, which run from {task.low:.12g} to {task.high:.12g}. Use labels_unit."
            )
    for key, plain in (("surgery", "none"), ("task_weighting", "fixed")):
        if getattr(recipe, key) != plain and not tasks_compete(recipe, trained):
            raise InputError(f"recipe: {key}: {getattr(recipe, key)} needs {COMPETITION}.")
    if recipe.frozen_layers and not recipe.frozen:
        _refuse_wrong_freezing(recipe, architecture)
    if recipe.pooling == "pooler" and not architecture.pooler:
        raise InputError(f"recipe: pooling: {recipe.encoder} has no pretrained pooler. Use first or mean.")
    if recipe.adapter == "pal" and not isinstance(architecture, BertArchitecture):
        raise InputError(
            f"recipe: adapter: pal works inside the layers of BERT, DistilBERT, RoBERTa and XLM-RoBERTa, "
            f"and {recipe.encoder} is none of them. Use bottleneck or none."
        )
    if recipe.adapter == "pal" and (recipe.adapter_size or 0) % PAL_HEADS:
        raise InputError(f"recipe: adapter_size must be a multiple of a PAL's {PAL_HEADS} attention heads.")


def _refuse_wrong_freezing(recipe: Recipe, architecture: Architecture) -> None:
    if recipe.frozen_layers >= 1 and recipe.frozen_layers not in range(architecture.layers):
        raise InputError(
            f"recipe: frozen_layers must be a share below 1, or a whole number below the "
            f"{architecture.layers} layers of {recipe.encoder}, not {recipe.frozen_layers}. "
            "To freeze them all, use frozen: true."
        )
    if recipe.adapter == "pal":
        raise InputError(
            "recipe: adapter: pal trains inside every layer, so it takes no frozen_layers. "
            "Use frozen: true, or another adapter."
        )


def _cosine_tasks(recipe: Recipe, trained: list[Task]) -> list[Task]:
    return [task for task in trained if is_cosine(recipe, task)]


Condition = Callable[[Recipe, list[Task]], object]

# When each key has an effect. A condition reads only keys that are absent from this table or above it,
# so a sampler that goes through the keys in this order never has to look ahead.
CONDITIONS: dict[str, tuple[str, Condition]] = {
    "pairs": ("a task on pairs", lambda r, ts: any(t.is_pair for t in ts)),
    "cosine.loss": ("pairs: cosine", _cosine_tasks),
    "cosine.margin": (
        "pairs: cosine and cosine.loss: embedding",
        lambda r, ts: _cosine_tasks(r, ts) and r.cosine.loss == "embedding",
    ),
    "loss_scaling": (
        "a regression task with pairs: cosine and cosine.loss: standard",
        lambda r, ts: r.cosine.loss == "standard" and any(not t.classes for t in _cosine_tasks(r, ts)),
    ),
    "head": ("a task that no cosine scores", lambda r, ts: len(_cosine_tasks(r, ts)) < len(ts)),
    "head_init": (
        "a linear head on texts encoded apart, and no adapter",
        lambda r, ts: any(can_fit_head(r, t) for t in ts),
    ),
    "adapter_size": ("an adapter", lambda r, ts: r.adapter != "none"),
    "surgery": (COMPETITION, tasks_compete),
    "sampling": ("two or more tasks, without pcgrad", lambda r, ts: len(ts) > 1 and r.surgery != "pcgrad"),
    "task_weighting": (COMPETITION, tasks_compete),
    # AdamW undoes any constant factor on the gradient of weights that one task has to itself.
    "task_weights": (f"that task among {COMPETITION}", tasks_compete),
    "class_weights": ("a classification task", lambda r, ts: any(t.classes for t in ts)),
    "label_smoothing": (
        "a classification task, without the cosine embedding loss",
        lambda r, ts: any(t.classes and not (is_cosine(r, t) and r.cosine.loss == "embedding") for t in ts),
    ),
    "warmup": ("schedule: linear", lambda r, ts: r.schedule == "linear"),
    "frozen_layers": ("an encoder that is not frozen", lambda r, ts: not r.frozen),
    "layer_decay": ("an encoder that is not frozen", lambda r, ts: not r.frozen),
    "dropout": (
        "an encoder that is not frozen, or a head other than a cosine",
        lambda r, ts: not r.frozen or len(_cosine_tasks(r, ts)) < len(ts),
    ),
    "smart.epsilon": ("smart.lambda above 0", lambda r, ts: r.smart.strength),
    "smart.steps": ("smart.lambda above 0", lambda r, ts: r.smart.strength),
    "smart.eta": ("smart.lambda above 0", lambda r, ts: r.smart.strength),
    "bregman.form": ("bregman.ratio above 0", lambda r, ts: r.bregman.ratio),
    "bregman.beta": ("bregman.ratio above 0", lambda r, ts: r.bregman.ratio),
    "perturbation.epsilon": ("perturbation.lambda above 0", lambda r, ts: r.perturbation.strength),
    "options": ("a head or regulariser that has this option", default_options),
}


def effective(recipe: Recipe, tasks: Mapping[str, Task]) -> dict[str, Any]:
    """The dotted keys that have an effect, with their values."""
    keys = TFIDF_KEYS if recipe.encoder == TFIDF else recipe.flat() if recipe.epochs else FITTING_KEYS
    return {k: v for k, v in recipe.flat().items() if k in keys and unmet_need(k, recipe, tasks) is None}


def _condition_name(key: str) -> str:
    return key.partition(".")[0] if key.startswith(("task_weights.", "options.")) else key


def dependency_order(key: str) -> int:
    name = _condition_name(key)
    return list(CONDITIONS).index(name) if name in CONDITIONS else -1


def unmet_need(key: str, recipe: Recipe, tasks: Mapping[str, Task]) -> str | None:
    """What `key` would need in order to have an effect in this recipe; None if it has one."""
    name = _condition_name(key)
    if name not in CONDITIONS:
        return None
    need, holds = CONDITIONS[name]
    trained = trained_tasks(recipe, tasks)
    if name == "task_weights" and key.partition(".")[2] not in (task.name for task in trained):
        return need
    if name == "options" and key.partition(".")[2] not in default_options(recipe, trained):
        return need
    return None if holds(recipe, trained) else need
