"""Pretrained weights of any supported family, under our encoder's names."""

import re

import torch
from torch import Tensor

from tunesemble.core.errors import InputError
from tunesemble.core.models.encoder_files import read_tensors
from tunesemble.core.models.pretrained import Pretrained

# Applied in order. Where there are two spellings, the second is DistilBERT's.
RENAMES = (
    (r"^(bert|distilbert|roberta)\.", ""),
    (r"\.gamma$", ".weight"),
    (r"\.beta$", ".bias"),
    (r"^embeddings\.word_embeddings\.weight", "words"),
    (r"^embeddings\.position_embeddings\.weight", "positions"),
    (r"^embeddings\.token_type_embeddings\.weight", "segments"),
    (r"^embeddings\.LayerNorm", "embedding_norm"),
    (r"^(encoder|transformer)\.layer\.", "layers."),
    (r"attention\.(self\.query|q_lin)", "query"),
    (r"attention\.(self\.key|k_lin)", "key"),
    (r"attention\.(self\.value|v_lin)", "value"),
    (r"attention\.(output\.dense|out_lin)", "attention_out"),
    (r"attention\.output\.LayerNorm|sa_layer_norm", "attention_norm"),
    (r"intermediate\.dense|ffn\.lin1", "expand"),
    (r"output\.dense|ffn\.lin2", "contract"),
    (r"output\.LayerNorm|output_layer_norm", "output_norm"),
    (r"^pooler\.dense", "pooler"),
)


def _rename(name: str) -> str:
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def read_encoder_weights(pretrained: Pretrained, names: list[str]) -> dict[str, Tensor]:
    """The float32 values of the named parameters of an Encoder."""
    stored = {_rename(name): value for name, value in read_tensors(pretrained.source.folder).items()}

    def read(name: str) -> Tensor:
        if ".qkv." in name:
            return torch.cat([read(name.replace("qkv", part)) for part in ("query", "key", "value")])
        if name not in stored:
            raise InputError(f"The encoder {pretrained.source.name!r} has no weights for {name}.")
        return stored[name].float()

    weights = {name: read(name) for name in names}
    # RoBERTa's table starts with rows for padding.
    weights["positions"] = weights["positions"][-pretrained.architecture.max_length :]
    if pretrained.architecture.segments == 1:  # RoBERTa adds its only segment vector to every token.
        weights["positions"] = weights["positions"] + read("segments")
    return weights
