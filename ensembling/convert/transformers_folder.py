"""One member as a model that transformers loads with its stock classes.

Those put a dense layer and a curve, such as tanh, between the pooled vector and the logits. On tiny values
tanh, GELU and a norm are all linear to within float32's rounding. So the head goes into that dense layer,
scaled down, and the last layer scales it up again. BERT has no mean pooling, so it gains a layer whose
attention is flat.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor, nn

from tunesemble.core.config.architecture import BertArchitecture
from tunesemble.core.config.task import Task
from tunesemble.core.errors import InputError
from tunesemble.core.models.heads import LinearClasses, LinearLabels, LinearScore
from tunesemble.core.models.model import Model
from tunesemble.core.probabilities import log_odds
from tunesemble.core.store.stored_model import StoredEncoder
from tunesemble.core.store.token_store import read_tokenizer
from tunesemble.core.texts import Texts, text_columns
from tunesemble.ensembling.convert.onnx_folder import float32_model
from tunesemble.ensembling.ensemble import Ensemble
from tunesemble.ensembling.export.serving import Export

TINY = 2.0**-22
# The first is far below any norm's epsilon, and the second vanishes beside the first.
MEAN_SCALE, RESIDUAL_SCALE = 2.0**-34, 2.0**-58
PROBLEMS = {
    "classification": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}
LAYER_NAMES = {
    "attention_out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "expand": "intermediate.dense",
    "contract": "output.dense",
    "output_norm": "output.LayerNorm",
}


def plain_model(export: Export, task: Task) -> tuple[StoredEncoder, Model]:
    """The task's one member, or an error that says how to get one."""
    member, *others = (export.members[name] for name in export.manifest["tasks"][task.name]["members"])
    faults, changes = [], {"head": "linear", "adapter": "none"} | ({"pairs": "cross"} if task.is_pair else {})
    if others:
        faults.append(f"{len(others) + 1} members")
    elif "vote" in export.ensembles[task.name].blend.rule:
        faults.append("a vote")
    if not all(_can_pool(each.spec, task) for each in (member, *others)):
        changes["pooling"] = "first"
    if not isinstance(member, StoredEncoder):
        faults += [] if others else ["a TF-IDF model"]
    elif not faults:
        model, recipe = float32_model(member), member.spec.recipe
        head = model.head(member.spec.place(task.name))
        checks = {
            "a head that is not linear": type(head) in (LinearClasses, LinearScore, LinearLabels),
            "an adapter": recipe.adapter == "none",
            "pairs that are encoded apart": not task.is_pair or recipe.pairs == "cross",
            "mean pooling, which its encoder's class lacks": "pooling" not in changes,
        }
        if not (faults := [fault for fault, is_fine in checks.items() if not is_fine]):
            return member, model
    options = " ".join(f"--set recipe.{key}={value}" for key, value in changes.items())
    raise InputError(
        f"transformers needs one encoder with a plain head, and {task.name!r} has {' and '.join(faults)}. "
        f"To get one, run `tunesemble distill STUDY {options}` and convert STUDY/distilled. "
        "Or use --to onnx, which takes any export."
    )


def _can_pool(spec: Any, task: Task) -> bool:
    shape = getattr(spec, "architecture", None)
    if shape is None or isinstance(shape, BertArchitecture):
        return True
    return spec.pooling(task) in (
        "first",
        *(["mean"] if _settings(shape)["model_type"] == "modernbert" else []),
    )


def _settings(architecture: Any) -> dict[str, Any]:
    return json.loads(architecture.config)


@torch.no_grad()
def write_transformers(
    member: StoredEncoder, model: Model, task: Task, ensemble: Ensemble, folder: Path
) -> None:
    shape, pooling = member.spec.architecture, member.spec.pooling(task)
    weight, bias = _final_head(model.head(member.spec.place(task.name)), task, ensemble)
    if len(weight) >= shape.width and pooling != "pooler":
        raise InputError(f"{task.name!r} has as many classes as its encoder is wide. Use --to onnx.")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_buffer(read_tokenizer(member.storage, member.spec.tokenizer)),
        model_max_length=member.spec.recipe.max_length,
        model_input_names=[
            "input_ids",
            "attention_mask",
            *(["token_type_ids"] if shape.segments > 1 else []),
        ],
        pad_token=_pad_token(member),
        split_special_tokens=True,
    )
    names = task.classes or (task.name,)
    settings = {"id2label": dict(enumerate(names)), "label2id": {name: i for i, name in enumerate(names)}}
    settings |= {"problem_type": PROBLEMS[task.kind]}
    # The last row makes the mean zero, so that a norm takes nothing away.
    projection = torch.zeros(shape.width, shape.width)
    if pooling != "pooler":
        projection[: len(weight)], projection[len(weight)] = weight, -weight.sum(0)
    if isinstance(shape, BertArchitecture):
        stock = as_bert(model, pooling, projection, settings)
        first, last = stock.bert.pooler.dense, stock.classifier
        if pooling == "mean":
            _fill(first, torch.eye(shape.width))
            _fill(last, torch.eye(*weight.shape) / MEAN_SCALE)
        elif pooling == "pooler":
            _fill(last, weight)
        else:
            _pass_through([first, last], projection)
    else:
        stock, last = _other_family(model, pooling, projection, settings)
    last.bias.copy_(bias)
    stock.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for weights in folder.glob("*.safetensors"):  # That library lets only their owner read them.
        shutil.copymode(folder / "config.json", weights)


def _final_head(head: Any, task: Task, ensemble: Ensemble) -> tuple[Tensor, Tensor]:
    """One linear layer that does the head's work, and then the blend's, calibration's and thresholds'."""
    weight, bias, blend = head.dense.weight.double().numpy(), head.dense.bias.double().numpy(), ensemble.blend
    if task.kind == "regression":
        weight, bias = weight * task.std, bias * task.std + task.mean
    elif task.kind == "multilabel":
        bias = bias + head.prior.numpy()
    elif len(bias) == 1:
        weight, bias = np.pad(weight, ((1, 0), (0, 0))), np.pad(bias, (1, 0))
    weight, bias = weight * blend.coefficients[0], bias * blend.coefficients[0] + np.array(blend.bias or 0.0)
    shifted = slice(None) if task.kind == "multilabel" else slice(1, 2)
    if calibration := ensemble.calibration:
        weight, bias = weight / calibration.temperature, bias / calibration.temperature
        bias[shifted] += calibration.shift
    if (threshold := ensemble.final_threshold) is not None:
        bias[shifted] -= log_odds(threshold, edge=1e-14)
    return torch.tensor(weight).float(), torch.tensor(bias).float()


def _pad_token(member: StoredEncoder) -> str:
    backend = member.tokenizer.backend
    known = (name for name in ("[PAD]", "<pad>") if backend.token_to_id(name) is not None)
    return next(known, str(backend.id_to_token(member.tokenizer.close[-1])))  # It is masked, so any will do.


def _fill(layer: Any, weight: Tensor | float) -> None:
    layer.weight[:] = weight
    if layer.bias is not None:
        layer.bias.zero_()


def _pass_through(steps: list[Any], projection: Tensor) -> None:
    """Makes two dense layers, and any norms between, give a multiple of the projection's first rows."""
    first, *norms, last = steps
    _fill(first, TINY * projection)
    for norm in norms:
        _fill(norm, 1.0)
    _fill(last, torch.eye(*last.weight.shape) / TINY)


def as_bert(model: Model, pooling: str, projection: Tensor, settings: dict[str, Any]) -> Any:
    """minBERT has already turned each of its families into BERT."""
    shape: Any = model.spec.architecture
    ours = dict(model.encoder.named_parameters())
    config = transformers.BertConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        num_hidden_layers=shape.layers + (pooling == "mean"),
        num_attention_heads=shape.heads,
        intermediate_size=shape.inner_width,
        max_position_embeddings=shape.max_length,
        type_vocab_size=max(shape.segments, 1),
        layer_norm_eps=shape.norm_epsilon,
        **settings,
    )
    stock: Any = transformers.BertForSequenceClassification(config).eval()
    theirs = dict(stock.bert.named_parameters())
    for parameter in theirs.values():
        parameter.zero_()
    for name, table in (("words", "word"), ("positions", "position"), ("segments", "token_type")):
        theirs[f"embeddings.{table}_embeddings.weight"][:] = ours.get(name, 0.0)
    for kind in ("weight", "bias"):
        theirs[f"embeddings.LayerNorm.{kind}"][:] = ours[f"embedding_norm.{kind}"]
        theirs[f"pooler.dense.{kind}"][:] = ours.get(f"pooler.{kind}", 0.0)
        for n in range(shape.layers):
            parts = {name: ours[f"layers.{n}.{part}.{kind}"] for part, name in LAYER_NAMES.items()}
            qkv = zip(("query", "key", "value"), ours[f"layers.{n}.qkv.{kind}"].chunk(3), strict=True)
            for name, value in (parts | {f"attention.self.{part}": value for part, value in qkv}).items():
                theirs[f"encoder.layer.{n}.{name}.{kind}"][:] = value
    if pooling == "mean":
        below, mean = stock.bert.encoder.layer[-2:]
        for parameter in below.output.LayerNorm.parameters():
            parameter *= RESIDUAL_SCALE
        _fill(mean.attention.self.value, torch.eye(shape.width) / RESIDUAL_SCALE)
        _fill(mean.attention.output.dense, MEAN_SCALE * projection)
        for norm in (mean.attention.output.LayerNorm, mean.output.LayerNorm):
            _fill(norm, shape.norm_epsilon**0.5)
    return stock


def _other_family(
    model: Model, pooling: str, projection: Tensor, settings: dict[str, Any]
) -> tuple[Any, Any]:
    """The model, and its last layer."""
    backbone: Any = model.encoder
    own = _settings(model.spec.architecture)
    own |= (
        {"classifier_pooling": {"first": "cls"}.get(pooling, pooling)}
        if own["model_type"] == "modernbert"
        else {}
    )
    config = transformers.AutoConfig.for_model(**own | settings)
    stock: Any = transformers.AutoModelForSequenceClassification.from_config(
        config, dtype=torch.float32
    ).eval()
    stock.base_model.load_state_dict(backbone.model.state_dict(), strict=False)
    # A model's code may call its curve as a plain function, so the head's gain is measured on the whole.
    inside = set(stock.base_model.modules()) - set(
        getattr(getattr(stock.base_model, "pooler", None), "modules", list)()
    )
    steps = [m for m in stock.modules() if m not in inside and isinstance(m, nn.Linear | nn.LayerNorm)]
    dense = [step for step in steps if isinstance(step, nn.Linear)]
    if len(dense) != 2 or dense[0].weight.shape != projection.shape:
        raise InputError(
            f"transformers' head for {own['model_type']} cannot hold a plain one. Use --to onnx."
        )
    _pass_through(steps, projection)
    seen: list[Tensor] = []
    with dense[0].register_forward_hook(
        lambda _, inputs, output: seen.append(output[0, : config.num_labels] / TINY)
    ):
        logits = stock(input_ids=torch.full((1, 4), len(backbone.words) - 1)).logits[0]
    dense[1].weight *= (seen[0] @ logits) / (logits @ logits)
    return stock, dense[1]


@torch.no_grad()
def predict_transformers(folder: Path, task: Task, examples: Texts) -> np.ndarray:
    """As a user would, in padded batches."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    columns, pieces = [column.tolist() for column in text_columns(examples)], []
    for start in range(0, len(columns[0]), 8):
        batch = (column[start : start + 8] for column in columns)
        pieces.append(model(**tokenizer(*batch, padding=True, truncation=True, return_tensors="pt")).logits)
    logits = torch.cat(pieces).double()
    if task.kind == "regression":
        return logits[:, 0].numpy()
    return (logits.sigmoid() if task.kind == "multilabel" else logits.softmax(1)).numpy()
