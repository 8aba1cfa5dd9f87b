"""A recipe: everything that decides what one trial learns. Any key may be fixed or searched."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from tunesemble.core.config.schema import Section, parse
from tunesemble.core.config.step_cost import StepCost
from tunesemble.core.registry import REGULARISERS

AUTO = "auto"
LINEAR = "linear"

LossScaling = Literal["none", "stretch", "sigmoid", "shift", "labels_signed", "labels_unit"]


class Smart(Section):
    strength: float = Field(0.0, ge=0, alias="lambda", description="Weight of the smoothness term; 0 is off")
    epsilon: float = Field(1e-3, gt=0, description="Largest change to any coordinate of a word embedding")
    steps: int = Field(1, ge=1, le=20, description="Ascent steps that look for the worst change")
    eta: float | None = Field(None, gt=0, description="Size of an ascent step; by default `epsilon`")

    @property
    def cost(self) -> StepCost:
        return StepCost(passes=2 * self.steps + 3, graphs=1) if self.strength else StepCost()


class Bregman(Section):
    ratio: float = Field(0.0, ge=0, description="Weight of the distance to the teacher; 0 is off")
    form: Literal["outputs", "euclidean", "kl"] = Field(
        "outputs", description="Measure that distance on outputs, or on parameters in one of two ways"
    )
    beta: float | None = Field(
        None, ge=0, lt=1, description="The teacher's momentum; by default .99 on outputs, 0 on parameters"
    )

    @property
    def cost(self) -> StepCost:
        by_form = {
            "outputs": StepCost(passes=1, saved_vectors=1, scratch_vectors=0.5),
            "euclidean": StepCost(saved_vectors=1, scratch_vectors=1),
            "kl": StepCost(saved_vectors=1, scratch_vectors=0.5),
        }
        return by_form[self.form] if self.ratio else StepCost()


class Perturbation(Section):
    strength: float = Field(
        0.0, ge=0, alias="lambda", description="Weight of the loss at perturbed parameters; 0 is off"
    )
    epsilon: float = Field(1e-4, gt=0, description="How far every parameter is moved uphill")

    @property
    def cost(self) -> StepCost:
        return StepCost(passes=3, scratch_vectors=1) if self.strength else StepCost()


class Cosine(Section):
    loss: Literal["standard", "embedding"] = Field(
        "standard", description="Squared error (cross-entropy for two classes), or the cosine embedding loss"
    )
    margin: float = Field(0.0, ge=-1, lt=1, description="Embedding loss: no cost for unlike pairs below this")


class Recipe(Section):
    encoder: str = Field(
        AUTO,
        min_length=1,
        description="A hub name, a folder or an export; with `auto` the search chooses from a short list",
    )
    tasks: tuple[str, ...] | None = Field(
        None, min_length=1, description="The tasks to train; by default all"
    )
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds new weights, batch order and dropout")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="Of the encoder's layers; `auto` is the fastest that the hardware has"
    )
    max_length: int = Field(256, ge=8, description="Tokens per sequence, never above the encoder's own limit")

    frozen: bool = Field(False, description="Leave the encoder as it is; train heads and adapters only")
    frozen_layers: int | float = Field(
        0,
        ge=0,
        description="Leave the embeddings and that many lower layers as they are; below 1, that share",
    )
    head: str = Field(LINEAR, description="Or the name of a head from `plugins`")
    head_init: Literal["random", "fitted"] = Field(
        "random",
        description="`fitted` starts each linear head from a regression on the pretrained encoder's vectors",
        json_schema_extra={"study_default": "`fitted`"},
    )
    pooling: Literal["auto", "first", "pooler", "mean"] = Field(
        "auto",
        description="A text's vector; `auto` is `mean` if frozen, fitted or compared, else the `first` token",
    )
    pairs: Literal["cross", "concat", "siamese", "cosine"] = Field(
        "cross",
        description="As one sequence; or apart, then joined, joined and compared, or compared by cosine",
    )
    loss_scaling: LossScaling = Field("labels_unit", description="How a cosine meets a regression label")
    cosine: Cosine = Cosine()
    adapter: Literal["none", "bottleneck", "pal"] = Field(
        "none", description="Per task: a bottleneck before the head, or projected attention in every layer"
    )
    adapter_size: int | None = Field(None, ge=1, le=4096, description="By default 256, or 204 for `pal`")

    epochs: int | float = Field(
        3,
        ge=0,
        le=1000,
        description="Passes over the rows, whole or not; 0 only fits the heads",
        json_schema_extra={"study_default": "by the rows"},
    )
    batch_size: int = Field(32, ge=1, le=4096, description="Examples in a batch, all from one task")
    max_rows: int | None = Field(
        None, ge=1, description="Most rows that one task adds to an epoch, in whole batches"
    )
    sampling: Literal["sequential", "round_robin", "proportional", "annealed"] = Field(
        "annealed", description="Which task each batch comes from"
    )
    surgery: Literal["none", "gem", "pcgrad"] = Field(
        "none", description="How conflicts between tasks' gradients are removed"
    )
    task_weights: dict[str, Annotated[float, Field(gt=0)]] = Field(
        {}, description="Loss weight by task name; 1 where not given"
    )
    task_weighting: Literal["fixed", "dynamic"] = Field(
        "fixed", description="`dynamic` also favours the tasks whose loss has stopped falling"
    )
    class_weights: Literal["none", "balanced"] = Field(
        "none", description="`balanced` gives every class the same total weight"
    )
    label_smoothing: float = Field(
        0.0, ge=0, lt=1, description="Share of each row's target that is spread over all classes"
    )

    learning_rate: float | None = Field(
        None, gt=0, description="The peak rate; by default 5e-5 at width 768, 3e-4 at 128; 1e-3 if frozen"
    )
    schedule: Literal["linear", "constant", "plateau"] = Field(
        "linear", description="Warm-up then linear decay; constant; or halved when dev stops improving"
    )
    warmup: float = Field(0.1, ge=0, lt=1, description="Share of the steps that `linear` spends warming up")
    layer_decay: float = Field(1.0, gt=0, le=1, description="Each layer's rate over that of the one above")
    weight_decay: float = Field(0.01, ge=0, description="AdamW's; spares biases, norms and embeddings")
    dropout: float = Field(0.1, ge=0, lt=1, description="In the encoder and before the head")
    clip: float | None = Field(1.0, gt=0, description="Largest gradient norm; null for no clipping")

    smart: Smart = Smart()
    bregman: Bregman = Bregman()
    perturbation: Perturbation = Perturbation()
    regularisers: dict[str, Annotated[float, Field(ge=0)]] = Field(
        {}, description="The strength of each regulariser from `plugins`, by name; 0 is off"
    )
    options: dict[str, bool | int | float | str] = Field(
        {}, description="Settings that a head or regulariser from `plugins` declares, by name"
    )

    def user_regularisers(self) -> dict[str, Any]:
        """The classes of those that are on. `refuse_unknown_units` reports any that is missing."""
        on = sorted(name for name, strength in self.regularisers.items() if strength)
        return {name: REGULARISERS[name] for name in on if name in REGULARISERS}

    def regulariser_costs(self) -> list[StepCost]:
        parts = [*(section for _, section in self), *self.user_regularisers().values()]
        return [part.cost for part in parts if hasattr(part, "cost")]

    def flat(self) -> dict[str, Any]:
        return flatten(self.model_dump(mode="json"))

    def with_values(self, values: Mapping[str, Any], where: str = "recipe") -> "Recipe":
        """A copy with the given dotted keys replaced."""
        return parse(Recipe, nest(self.flat() | dict(values)), where)


GROUPS = ("smart", "bregman", "perturbation", "cosine", "task_weights", "regularisers", "options")


def flatten(nested: Mapping[str, Any]) -> dict[str, Any]:
    """{"smart": {"lambda": 1}} -> {"smart.lambda": 1}. Keys that are already dotted stay."""
    flat = {}
    for key, value in nested.items():
        if key in GROUPS and isinstance(value, Mapping):
            flat.update({f"{key}.{inner}": item for inner, item in value.items()})
        else:
            flat[str(key)] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        # Only the first dot separates, since a task's name may hold more.
        group, dot, inner = key.partition(".")
        if dot and group in GROUPS and isinstance(nested.setdefault(group, {}), dict):
            nested[group][inner] = value
        else:
            nested[key] = value
    return nested
