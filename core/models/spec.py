"""A model's description: its recipe, shape, tasks and tokenizer."""

from collections.abc import Mapping

from tunesemble.core.config.architecture import BertArchitecture, TransformersArchitecture
from tunesemble.core.config.recipe import Recipe
from tunesemble.core.config.recipe_rules import resolve
from tunesemble.core.config.schema import Section
from tunesemble.core.config.task import Task
from tunesemble.core.models.pretrained import Find, find_pretrained


class ModelSpec(Section):
    """All that is needed to rebuild a model around its weights."""

    recipe: Recipe
    architecture: BertArchitecture | TransformersArchitecture
    tasks: tuple[Task, ...]
    # The digest of the tokenizer, which names its file.
    tokenizer: str

    @classmethod
    def of(cls, recipe: Recipe, tasks: Mapping[str, Task], find: Find = find_pretrained) -> "ModelSpec":
        """Raises InputError for an unknown encoder or a senseless recipe."""
        pretrained = find(recipe.encoder)
        recipe = resolve(recipe, tasks, pretrained.architecture)
        trained = tuple(tasks[name] for name in recipe.tasks or ())
        return cls(
            recipe=recipe,
            architecture=pretrained.architecture,
            tasks=trained,
            tokenizer=pretrained.tokenizer_digest,
        )

    @property
    def has_fixed_features(self) -> bool:
        """Whether training leaves the pooled vectors as they were."""
        return self.recipe.frozen and self.recipe.adapter != "pal"

    @property
    def trains_on_pooled(self) -> bool:
        """Whether the encoder need see each train row only once. SMART needs the embeddings every time."""
        return self.has_fixed_features and not self.recipe.smart.strength

    def place(self, task: str) -> int:
        return [known.name for known in self.tasks].index(task)
