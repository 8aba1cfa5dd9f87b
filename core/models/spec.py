"""A model's description: its recipe, shape, tasks and tokenizer."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from pydantic import Field

from tunesemble.core.config.architecture import BertArchitecture, TransformersArchitecture
from tunesemble.core.config.recipe import Recipe
from tunesemble.core.config.recipe_rules import TFIDF, frozen_layer_count, pooling_of, resolve
from tunesemble.core.config.schema import Section
from tunesemble.core.config.task import Task
from tunesemble.core.config.user_units import code_of
from tunesemble.core.models.pretrained import Find, find_pretrained


class Spec(Section):
    """All that is needed to rebuild a model around its weights."""

    recipe: Recipe
    tasks: tuple[Task, ...]
    # By recipe key, the checksum of the plugin that it needs. So editing one changes no earlier trial.
    code: dict[str, str] = Field(default_factory=dict, exclude_if=lambda code: not code)

    def place(self, task: str) -> int:
        return [known.name for known in self.tasks].index(task)

    @property
    def tokenizers(self) -> tuple[str, ...]:
        """The digests of those that the model needs."""
        return ()

    @property
    @abstractmethod
    def requirements(self) -> Sequence[str]:
        """The libraries that it needs to predict, besides those that every export does."""


class ModelSpec(Spec):
    """Of an encoder with heads."""

    architecture: BertArchitecture | TransformersArchitecture
    # The digest of the tokenizer, which names its file.
    tokenizer: str
    # What `pooling: auto` means for the tasks that an export, as the encoder, was already tuned for.
    poolings: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def of(cls, recipe: Recipe, tasks: Mapping[str, Task], find: Find = find_pretrained) -> "ModelSpec":
        """Raises InputError for an unknown encoder or a senseless recipe."""
        pretrained = find(recipe.encoder)
        recipe = resolve(recipe, tasks, pretrained.architecture)
        trained = tuple(tasks[name] for name in recipe.tasks or ())
        poolings = {}
        if (member := pretrained.source.member) and recipe.pooling == "auto":
            poolings = {
                t.name: member.poolings[t.name] for t in trained if member.place(t, recipe) is not None
            }
        return cls(
            recipe=recipe,
            architecture=pretrained.architecture,
            tasks=trained,
            tokenizer=pretrained.tokenizer_digest,
            poolings=poolings,
            code=code_of(recipe, trained),
        )

    def pooling(self, task: Task) -> str:
        return self.poolings.get(task.name) or pooling_of(task, self.recipe)

    @property
    def frozen_layers(self) -> int:
        return frozen_layer_count(self.recipe, self.architecture)

    @property
    def fixed_layers(self) -> int:
        """The lower layers whose output training never changes, and that can be run apart from the rest."""
        return self.frozen_layers if self.architecture.is_divisible and self.recipe.adapter != "pal" else 0

    def sharing_key(self, task: str) -> tuple:
        """A study's models with equal keys give a task's rows the same states in their fixed layers."""
        recipe = self.recipe
        is_cross = self.tasks[self.place(task)].is_pair and recipe.pairs == "cross"
        return recipe.encoder, self.tokenizer, recipe.max_length, is_cross, recipe.precision == "float32"

    @property
    def trains_on_states(self) -> bool:
        """Whether only the upper layers need see a train row again. SMART needs the embeddings every time,
        and a user's regulariser may. In under one epoch no row comes again."""
        recipe = self.recipe
        needs_embeddings = recipe.smart.strength or any(recipe.regularisers.values())
        return self.fixed_layers > 0 and recipe.epochs >= 1 and not (recipe.frozen or needs_embeddings)

    @property
    def has_fixed_features(self) -> bool:
        """Whether training leaves the pooled vectors as they were."""
        return self.recipe.frozen and self.recipe.adapter != "pal"

    @property
    def trains_on_pooled(self) -> bool:
        """Whether the encoder need see each train row only once. SMART needs the embeddings every time."""
        return self.has_fixed_features and not self.recipe.smart.strength

    @property
    def tokenizers(self) -> tuple[str, ...]:
        return (self.tokenizer,)

    @property
    def requirements(self) -> Sequence[str]:
        return self.architecture.requirements


class TfidfSpec(Spec):
    @property
    def requirements(self) -> Sequence[str]:
        return ("scikit-learn",)

    @classmethod
    def of(cls, tasks: Mapping[str, Task], class_weights: str) -> "TfidfSpec":
        values = {"encoder": TFIDF, "tasks": list(tasks), "epochs": 0, "class_weights": class_weights}
        return cls(recipe=Recipe().with_values(values), tasks=tuple(tasks.values()))


type AnySpec = ModelSpec | TfidfSpec
