"""The files of a pretrained encoder's folder, and its weights as they are stored there."""

import json
import zipfile
from pathlib import Path
from pickle import UnpicklingError
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from tunesemble.core.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

CONFIG = "config.json"
VOCABULARIES = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "spm.model",
    "spiece.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "tokenizer.model",
)
SETTINGS = (CONFIG, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")
# Each holds the weights, or lists the shards that do. The first that is there counts, as in transformers.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def read_settings(folder: Path, name: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    return json.loads((folder / name).read_bytes()) if (folder / name).is_file() else {}


def _weights_entry(folder: Path) -> list[Path]:
    return [folder / name for name in WEIGHTS if (folder / name).is_file()][:1]


def weight_files(folder: Path) -> list[Path]:
    """The one file, or the shards that an index names. Empty if there is neither."""
    entry = _weights_entry(folder)
    if not entry or entry[0].suffix != ".json":
        return entry
    shards = sorted(set(read_settings(folder, entry[0].name)["weight_map"].values()))
    for shard in shards:
        if Path(shard).name != shard:
            raise InputError(f"{entry[0]} names a shard outside its folder: {shard!r}.")
    return [folder / shard for shard in shards]


def encoder_files(folder: Path) -> list[Path]:
    """All that a copy of the encoder needs."""
    small = [folder / name for name in (*SETTINGS, *VOCABULARIES)]
    return [f for f in dict.fromkeys(small + _weights_entry(folder) + weight_files(folder)) if f.is_file()]


def tensor_names(folder: Path) -> list[str]:
    """For safetensors this reads only headers, and needs no torch."""
    names = []
    for file in weight_files(folder):
        if file.suffix == ".safetensors":
            with safe_open(file, "np") as stored:
                names += stored.keys()
        else:
            names += _read_bin(file)
    return names


def read_tensors(folder: Path) -> "dict[str, Tensor]":
    from safetensors.torch import load_file

    tensors: dict[str, Tensor] = {}
    for file in weight_files(folder):
        tensors |= load_file(file) if file.suffix == ".safetensors" else _read_bin(file)
    return tensors


def _read_bin(file: Path) -> "dict[str, Tensor]":
    import torch

    from tunesemble.core.models.legacy_bin import read_legacy_bin

    try:
        if not zipfile.is_zipfile(file):
            return read_legacy_bin(file)
        # `weights_only` builds tensors and plain containers, and refuses to call anything else.
        return torch.load(file, "cpu", weights_only=True, mmap=True)
    except UnpicklingError:
        raise InputError(
            f"{file} is damaged, or holds code as well as tensors, and such code is never run. "
            "Use a copy of the encoder that has model.safetensors."
        ) from None
