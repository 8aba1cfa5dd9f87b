"""The stock way to train the same models: transformers, written as well as we can.

Tuned, it has bfloat16 where the hardware does (elsewhere that would slow it), SDPA, fused AdamW and text
tokenised once, in a bare loop without the Trainer's overhead. It reads a tunesemble recipe, so that both
sides run the same experiment. Length-grouped batches are quicker and random ones may learn more, so the
benchmarks try both and compare with the better.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer, get_linear_schedule_with_warmup
from transformers.trainer_pt_utils import get_length_grouped_indices

from tunesemble.core.config.task import Task
from tunesemble.core.hardware import best_device, compute_dtype
from tunesemble.core.models.heads import SCALINGS
from tunesemble.core.models.spec import ModelSpec
from tunesemble.core.training.sampling import plan_steps

# For each side of a pair that is encoded apart, or the only one: each row's token ids and segment ids.
Sides = list[dict[str, list[list[int]]]]


@dataclass(frozen=True)
class Setup:
    half: bool = compute_dtype("auto", best_device()) == torch.bfloat16
    grouped: bool = True
    attention: str = "sdpa"
    compiled: bool = False


TUNED = Setup()


def tokenise(tokenizer: AutoTokenizer, examples: pd.DataFrame, pairs: str, max_length: int) -> Sides:
    texts = [examples[column].tolist() for column in ("text_a", "text_b") if column in examples]
    groups = [texts] if pairs == "cross" else [[text] for text in texts]
    options = {"truncation": True, "max_length": max_length, "return_attention_mask": False}
    return [dict(tokenizer(*group, **options)) for group in groups]


def lengths_of(sides: Sides) -> np.ndarray:
    return np.max([[len(ids) for ids in side["input_ids"]] for side in sides], axis=0)


def collate(sides: Sides, rows: np.ndarray, device: torch.device) -> dict[str, Tensor]:
    """Both sides go through the encoder as one batch."""
    lengths = np.array([len(side["input_ids"][row]) for side in sides for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    batch = {"attention_mask": mask.astype(np.int64)}
    for key in sides[0]:
        batch[key] = np.zeros(mask.shape, np.int64)
        batch[key][mask] = [token for side in sides for row in rows for token in side[key][row]]
    return {key: torch.from_numpy(array).to(device, non_blocking=True) for key, array in batch.items()}


class PeerModel(nn.Module):
    def __init__(self, spec: ModelSpec, setup: Setup) -> None:
        super().__init__()
        self.spec = spec
        self.encoder = AutoModel.from_pretrained(
            spec.recipe.encoder, attn_implementation=setup.attention, add_pooling_layer=False
        )
        width = self.encoder.config.hidden_size
        self.heads = nn.ModuleList(nn.Linear(width, len(task.classes) or 1) for task in spec.tasks)
        for head in self.heads:
            nn.init.normal_(head.weight, std=0.02)
            nn.init.zeros_(head.bias)
        if setup.compiled:
            self.encoder.compile(dynamic=True)

    def uses_cosine(self, task: Task) -> bool:
        return task.is_pair and self.spec.recipe.pairs == "cosine"

    def forward(self, place: int, batch: dict[str, Tensor], embedded: Tensor | None = None) -> Tensor:
        """Logits, or scores as the loss sees them."""
        task = self.spec.tasks[place]
        if embedded is not None:
            batch = {key: value for key, value in batch.items() if key != "input_ids"} | {
                "inputs_embeds": embedded
            }
        hidden = self.encoder(**batch).last_hidden_state
        if not self.uses_cosine(task):
            return self.heads[place](F.dropout(hidden[:, 0], 0.1, self.training)).float().squeeze(-1)
        mask = batch["attention_mask"][..., None]
        cos = F.cosine_similarity(*((hidden.float() * mask).sum(1) / mask.sum(1)).chunk(2))
        if task.classes:
            return F.pad(10 * (cos - 0.5)[:, None], (1, 0))
        share, span = SCALINGS[self.spec.recipe.loss_scaling](cos, task.low, task.high)
        return share * span

    def label_scale(self, task: Task) -> tuple[float, float]:
        """(offset, factor), such that a label is offset + factor * output."""
        if not self.uses_cosine(task):
            return task.mean, task.std
        span = SCALINGS[self.spec.recipe.loss_scaling](torch.zeros(()), task.low, task.high)[1]
        return task.low, (task.high - task.low) / span

    def loss(self, place: int, output: Tensor, labels: Tensor, class_weights: Tensor | None) -> Tensor:
        if self.spec.tasks[place].classes:
            return F.cross_entropy(output, labels, class_weights, reduction="sum") / len(labels)
        offset, factor = self.label_scale(self.spec.tasks[place])
        return F.mse_loss(output, (labels.float() - offset) / factor)

    def batch_tokens(self) -> int:
        """In prediction. On a CPU these were the fastest of 384 to 6,144, at widths 128 and 384."""
        if self.encoder.device.type != "cpu":
            return 16384
        return 3072 if self.encoder.config.hidden_size <= 128 else 768

    @torch.inference_mode()
    def predict(self, place: int, sides: Sides) -> np.ndarray:
        """Sorted by length and cut by tokens, so that there is next to no padding."""
        task, lengths = self.spec.tasks[place], lengths_of(sides)
        order, tokens = np.argsort(lengths, kind="stable"), self.batch_tokens()
        batches = np.split(order, np.flatnonzero(np.diff(np.cumsum(lengths[order]) // tokens)) + 1)
        output = torch.cat([self(place, collate(sides, rows, self.encoder.device)) for rows in batches])
        offset, factor = self.label_scale(task)
        return (
            (output.softmax(-1) if task.classes else offset + factor * output).cpu().numpy()[order.argsort()]
        )


def divergence(output: Tensor, other: Tensor) -> Tensor:
    if output.ndim == 1:
        return F.mse_loss(output, other)
    log_p, log_q = output.log_softmax(-1), other.log_softmax(-1)
    return ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum(-1).mean()


class PeerTrainer:
    def __init__(
        self,
        spec: ModelSpec,
        data: list[tuple[Sides, np.ndarray]],
        device: torch.device,
        setup: Setup = TUNED,
    ) -> None:
        self.recipe = recipe = spec.recipe
        torch.manual_seed(recipe.seed)
        self.data, self.device, self.setup = data, device, setup
        self.model = PeerModel(spec, setup).to(device).train()
        self.teacher = copy.deepcopy(self.model).requires_grad_(False) if recipe.bregman.ratio else None
        parameters = list(self.model.parameters())
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": recipe.weight_decay},
            {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
        ]
        self.optimiser = torch.optim.AdamW(groups, lr=recipe.learning_rate, fused=True)
        self.plan = [step[0][0] for step in plan_steps(recipe, [len(labels) for _, labels in data], False)]
        self.schedule = get_linear_schedule_with_warmup(
            self.optimiser, int(recipe.warmup * len(self.plan)), len(self.plan)
        )
        self.batches = [self._batches(lengths_of(sides)) for sides, _ in data]
        self.class_weights = [
            self._balancing(task, labels) for task, (_, labels) in zip(spec.tasks, data, strict=True)
        ]
        self.steps_done = 0
        self.seeds, self.step_seed = np.random.default_rng(recipe.seed), 0

    def _balancing(self, task: Task, labels: np.ndarray) -> Tensor | None:
        if not task.classes or self.recipe.class_weights != "balanced":
            return None
        counts = np.bincount(labels, minlength=len(task.classes)).clip(1)
        return torch.tensor(counts.mean() / counts, dtype=torch.float32, device=self.device)

    def _batches(self, lengths: np.ndarray) -> Iterator[np.ndarray]:
        size = self.recipe.batch_size
        while True:
            order = (
                get_length_grouped_indices(lengths.tolist(), size)
                if self.setup.grouped
                else torch.randperm(len(lengths))
            )
            batches = np.split(np.asarray(order), range(size, len(order), size))
            # Dealt by the golden ratio, so that even a short stretch of steps is a fair sample of lengths.
            batches.sort(key=lambda rows: lengths[rows].max())
            places = (torch.rand(()) + 0.618034 * torch.arange(len(batches))) % 1
            yield from (batches[index] for index in places.argsort().argsort())

    def step(self) -> int:
        """Returns the number of examples."""
        place, recipe = self.plan[self.steps_done], self.recipe
        (sides, labels), rows = self.data[place], next(self.batches[place])
        batch = collate(sides, rows, self.device)
        self.step_seed = int(self.seeds.integers(2**32))
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.setup.half):
            output = self._output(self.model, place, batch)
            loss = self.model.loss(
                place,
                output,
                torch.from_numpy(labels[rows]).to(self.device, non_blocking=True),
                self.class_weights[place],
            )
            if recipe.smart.strength:
                loss = loss + recipe.smart.strength * self._smoothness(place, batch, output)
            if self.teacher:
                loss = loss + recipe.bregman.ratio * divergence(
                    output, self._output(self.teacher, place, batch)
                )
        loss.backward()
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        # The task's weight applies after clipping, which would otherwise undo it. One pass does both.
        factor = recipe.task_weights[self.model.spec.tasks[place].name] if len(self.data) > 1 else 1.0
        if recipe.clip:
            factor = factor / (nn.utils.get_total_norm(gradients, foreach=True) / recipe.clip).clamp(min=1)
        torch._foreach_mul_(gradients, factor)
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.schedule.step()
        if self.teacher:
            with torch.no_grad():
                torch._foreach_lerp_(
                    list(self.teacher.parameters()), list(self.model.parameters()), 1 - recipe.bregman.beta
                )
        self.steps_done += 1
        return len(rows)

    def _output(
        self, model: PeerModel, place: int, batch: dict[str, Tensor], embedded: Tensor | None = None
    ) -> Tensor:
        """Every pass of a step draws the same dropout masks, or SMART and Bregman would measure dropout."""
        is_cpu = self.device.type == "cpu"
        (torch.default_generator if is_cpu else torch.get_device_module(self.device)).manual_seed(
            self.step_seed
        )
        return model(place, batch, embedded)

    def _smoothness(self, place: int, batch: dict[str, Tensor], output: Tensor) -> Tensor:
        epsilon = self.recipe.smart.epsilon
        embedded = self.model.encoder.get_input_embeddings()(batch["input_ids"])
        shift = torch.empty_like(embedded).uniform_(-epsilon / 10, epsilon / 10).requires_grad_()
        (ascent,) = torch.autograd.grad(
            divergence(self._output(self.model, place, batch, embedded.detach() + shift), output.detach()),
            shift,
        )
        direction = ascent / ascent.abs().amax(-1, keepdim=True).clamp(min=1e-30)
        shift = (shift.detach() + epsilon * direction).clamp(-epsilon, epsilon)
        return divergence(self._output(self.model, place, batch, embedded + shift), output)

    def for_serving(self) -> PeerModel:
        """Weights cast once, which is faster than autocast."""
        return copy.deepcopy(self.model).to(torch.bfloat16 if self.setup.half else torch.float32).eval()
