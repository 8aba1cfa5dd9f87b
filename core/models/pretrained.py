"""Finds a pretrained encoder by hub name, folder or export, and reads its shape and tokenizer."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from tunesemble.core.config.architecture import BertArchitecture, TransformersArchitecture
from tunesemble.core.config.exported import Member, export_folder
from tunesemble.core.errors import InputError
from tunesemble.core.models.encoder_files import (
    CONFIG,
    encoder_files,
    read_settings,
    tensor_names,
    weight_files,
)
from tunesemble.core.models.pretrained_tokenizer import table_rows_needed, tokenizer_json

MINBERT_FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta")
# JSON from an encoder's name to a copy of it. On a cluster the name may be a folder on another machine.
ENCODER_PATHS = "TUNESEMBLE_ENCODERS"


@dataclass(frozen=True)
class Source:
    """Where an encoder's files are on this machine."""

    name: str
    folder: Path
    # The hub's commit; None for a folder.
    revision: str | None
    # Each file's name, size and time of change, so that nothing is remembered of a file that has changed.
    stamps: tuple[tuple[str, int, int], ...] = field(repr=False)
    # If the folder is an export.
    member: Member | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Pretrained:
    source: Source
    architecture: BertArchitecture | TransformersArchitecture
    tokenizer_json: str = field(repr=False)

    @cached_property
    def tokenizer_digest(self) -> str:
        return hashlib.sha256(self.tokenizer_json.encode()).hexdigest()[:16]


# From an encoder's name: `find_pretrained`, or a study's own.
Find = Callable[[str], Pretrained]


def find_pretrained(name: str) -> Pretrained:
    """As it is now. Within a study use `StudyEncoders`, which keeps to what the study began with."""
    return read_pretrained(locate(name))


def _place(name: str) -> Path:
    return Path(json.loads(os.environ.get(ENCODER_PATHS, "{}")).get(name, name))


def find_export(name: str) -> Path | None:
    """Its folder, if the encoder of that name is an export."""
    with _naming_damage(name):
        return export_folder(_place(name).absolute())


def locate(name: str, revision: str | None = None) -> Source:
    """Downloads the encoder if need be. `revision` is for the hub."""
    place = _place(name)
    with _naming_damage(name):
        if export := find_export(name):
            member = Member.of(export)
            return Source(name, export, None, _stamps(export, member.files), member)
        is_folder = place.is_dir()
        folder = place.absolute() if is_folder else _download(name, revision)
        for needed in [folder / CONFIG, *(weight_files(folder) or [folder / "model.safetensors"])]:
            if not needed.is_file():
                raise InputError(f"The encoder {name!r} has no {needed.name}.")
        stamps = _stamps(folder, encoder_files(folder))
    return Source(name, folder, None if is_folder else folder.name, stamps)


def _stamps(folder: Path, files: list[Path]) -> tuple[tuple[str, int, int], ...]:
    return tuple((f.relative_to(folder).as_posix(), f.stat().st_size, f.stat().st_ctime_ns) for f in files)


@cache
def file_digests(source: Source) -> dict[str, str]:
    digests = {}
    for name, _, _ in source.stamps:
        with (source.folder / name).open("rb") as file:
            digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


@cache
def read_pretrained(source: Source) -> Pretrained:
    """An encoder that minBERT runs is read without torch or transformers."""
    name, folder = source.name, source.folder
    with _naming_damage(name):
        if member := source.member:
            member.read_weights()  # So that damage stops the command, and not each trial.
            return Pretrained(source, member.architecture, member.read_tokenizer())
        config, stored = _read_config(name, folder), tensor_names(folder)
        architecture: BertArchitecture | TransformersArchitecture
        if _suits_minbert(config):
            architecture = _bert_architecture(config, any(n.endswith("pooler.dense.weight") for n in stored))
        else:
            from tunesemble.core.models.transformers_backbone import examine

            architecture = examine(source, config)
        tokenizer = tokenizer_json(name, folder, config["model_type"])
        if (needed := table_rows_needed(tokenizer)) > architecture.vocabulary:
            raise InputError(
                f"The encoder {name!r} has a tokenizer of {needed:,} tokens, but embeddings for only "
                f"{architecture.vocabulary:,}. If tokens were added, call the model's "
                "resize_token_embeddings and save it again; else use the tokenizer that it was trained with."
            )
    return Pretrained(source, architecture, tokenizer)


@contextmanager
def _naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # tokenizers raises the base class itself.
        cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        raise InputError(f"The encoder {name!r} is damaged or incomplete: {cause}") from None


@cache
def _download(name: str, revision: str | None) -> Path:
    from tunesemble.core.models.hub import download

    return download(name, revision, check=lambda folder: _read_config(name, folder))


def _read_config(name: str, folder: Path) -> dict[str, Any]:
    """Refuses what neither minBERT nor transformers would compute as it was trained."""
    if not (folder / CONFIG).is_file():
        raise InputError(f"The encoder {name!r} has no {CONFIG}.")
    config = {"model_type": "bert"} | read_settings(folder, CONFIG)  # The first BERTs predate that key.
    if config["model_type"] in MINBERT_FAMILIES:
        for key, value in {"position_embedding_type": "absolute", "is_decoder": False}.items():
            if config.get(key, value) != value:
                raise InputError(
                    f"The encoder {name!r} has {key}={config[key]!r}; only {value!r} is supported."
                )
    if not _suits_minbert(config):
        from tunesemble.core.models.transformers_loading import refuse_unloadable

        refuse_unloadable(name, config)
    return config


def _suits_minbert(config: dict[str, Any]) -> bool:
    activations = {config.get(key, "gelu") for key in ("hidden_act", "activation")}
    return config["model_type"] in MINBERT_FAMILIES and activations == {"gelu"}


def _bert_architecture(config: dict[str, Any], pooler: bool) -> BertArchitecture:
    # RoBERTa's position table starts with rows for padding, which no real token uses.
    first_position = config.get("pad_token_id", 1) + 1 if "roberta" in config["model_type"] else 0
    return BertArchitecture(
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
