"""Finds a pretrained encoder by hub name or folder, and reads its shape and tokenizer. No torch."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from safetensors import safe_open
from tokenizers import BertWordPieceTokenizer, Tokenizer

from tunesemble.core.config.architecture import Architecture
from tunesemble.core.errors import InputError

FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta")
WEIGHTS = "model.safetensors"
FILES = [WEIGHTS, "config.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt"]
# JSON from an encoder's name to a copy of it. On a cluster the name may be a folder on another machine.
ENCODER_PATHS = "TUNESEMBLE_ENCODERS"


@dataclass(frozen=True)
class Pretrained:
    weights: Path
    architecture: Architecture
    tokenizer_json: str = field(repr=False)
    # RoBERTa's position table starts with rows for padding, which no real token uses.
    first_position: int

    @cached_property
    def tokenizer_digest(self) -> str:
        return hashlib.sha256(self.tokenizer_json.encode()).hexdigest()[:16]


@cache
def find_pretrained(name: str) -> Pretrained:
    place = Path(json.loads(os.environ.get(ENCODER_PATHS, "{}")).get(name, name))
    folder = place if place.is_dir() else _download(name)
    for needed in ("config.json", WEIGHTS):
        if not (folder / needed).is_file():
            raise InputError(f"The encoder {name!r} has no {needed}.")
    try:
        config = json.loads((folder / "config.json").read_bytes())
        _refuse_unsupported(name, config)
        with safe_open(folder / WEIGHTS, "np") as stored:
            pooler = any(key.endswith("pooler.dense.weight") for key in stored.keys())  # noqa: SIM118
        first_position = config.get("pad_token_id", 1) + 1 if "roberta" in config["model_type"] else 0
        architecture = Architecture(
            vocabulary=config["vocab_size"],
            width=config.get("dim") or config["hidden_size"],
            layers=config.get("n_layers") or config["num_hidden_layers"],
            heads=config.get("n_heads") or config["num_attention_heads"],
            inner_width=config.get("hidden_dim") or config["intermediate_size"],
            max_length=config["max_position_embeddings"] - first_position,
            segments=0 if config["model_type"] == "distilbert" else config["type_vocab_size"],
            norm_epsilon=config.get("layer_norm_eps", 1e-12),
            pooler=pooler,
        )
        return Pretrained(folder / WEIGHTS, architecture, _tokenizer_json(name, folder), first_position)
    except InputError:
        raise
    except Exception as error:  # tokenizers raises the base class itself.
        raise InputError(f"The encoder {name!r} is damaged or incomplete: {_cause(error)}") from None


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]


def _download(name: str) -> Path:
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError
    from huggingface_hub.utils import disable_progress_bars

    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        # The copy on disk comes first: a study must not change encoders when the hub's main branch moves.
        try:
            cached = Path(snapshot_download(name, allow_patterns=FILES, local_files_only=True))
            if (cached / WEIGHTS).exists() and any(
                (cached / f).exists() for f in ("tokenizer.json", "vocab.txt")
            ):
                return cached
        except LocalEntryNotFoundError:
            pass
        with disable_progress_bars():
            # The configuration alone, so that an unsupported model is refused before its weights are fetched.
            config = Path(snapshot_download(name, allow_patterns="config.json")) / "config.json"
        _refuse_unsupported(name, json.loads(config.read_bytes()))
        return Path(snapshot_download(name, allow_patterns=FILES))
    except InputError:
        raise
    except Exception as error:  # The hub's client raises many unrelated kinds.
        raise InputError(
            f"The encoder {name!r} is neither a folder nor to be had from the hub: {_cause(error)}"
        ) from None


def _refuse_unsupported(name: str, config: dict[str, Any]) -> None:
    # The first BERT uploads predate the `model_type` key.
    family = config.setdefault("model_type", "bert")
    if family not in FAMILIES:
        raise InputError(f"The encoder {name!r} is a {family!r} model. Supported: {', '.join(FAMILIES)}.")
    supported = {"hidden_act": "gelu", "activation": "gelu", "position_embedding_type": "absolute"}
    for key, value in (supported | {"is_decoder": False}).items():
        if config.get(key, value) != value:
            raise InputError(f"The encoder {name!r} has {key}={config[key]!r}; only {value!r} is supported.")


def _tokenizer_json(name: str, folder: Path) -> str:
    if (folder / "tokenizer.json").is_file():
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    elif (folder / "vocab.txt").is_file():
        settings_file = folder / "tokenizer_config.json"
        settings = json.loads(settings_file.read_bytes()) if settings_file.is_file() else {}
        # Others, such as BertJapaneseTokenizer, also keep a vocab.txt but cut words by other rules.
        kind = (settings.get("tokenizer_class") or "BertTokenizer").removesuffix("Fast")
        if kind not in ("BertTokenizer", "DistilBertTokenizer"):
            raise InputError(f"The encoder {name!r} has no tokenizer.json, and its {kind} is not supported.")
        tokenizer = BertWordPieceTokenizer(
            str(folder / "vocab.txt"),
            lowercase=settings.get("do_lower_case", True),
            strip_accents=settings.get("strip_accents"),
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        )
    else:
        raise InputError(f"The encoder {name!r} has neither tokenizer.json nor vocab.txt.")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer.to_str()
