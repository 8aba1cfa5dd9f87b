"""Builds and loads models and tokenizers with transformers' own classes, never with an encoder's code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights
from transformers.utils import logging

from tunesemble.core.errors import InputError
from tunesemble.core.models.encoder_files import read_tensors

# Keys that make transformers fetch code or other files, or that describe only how the model was saved.
IGNORED_KEYS = {"auto_map", "architectures", "transformers_weights", "dtype", "torch_dtype", "name_or_path"}
IGNORED_KEYS |= {"id2label", "label2id", "return_dict", "output_attentions", "output_hidden_states"}


def plain_config(config: dict[str, Any]) -> dict[str, Any]:
    """Without paths, and without anything that names code, such as an attention kernel on the hub."""
    return {
        key: plain_config(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key in IGNORED_KEYS or key.startswith("_") or key.endswith("_implementation"))
    }


def refuse_unloadable(name: str, config: dict[str, Any]) -> None:
    kind = config["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        needs = " It needs code of its own, which is never run." if "auto_map" in config else ""
        raise InputError(
            f"The encoder {name!r} is a {kind!r} model, which transformers {transformers.__version__} does "
            f"not have.{needs} Choose another encoder, or upgrade transformers."
        )
    if config.get("quantization_config"):
        raise InputError(f"The encoder {name!r} is quantised, so it cannot be trained. Use the original.")


@contextmanager
def quietly() -> Iterator[None]:
    """transformers reports every pretraining head that goes unused, and draws progress bars."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _classes(settings: dict[str, Any]) -> tuple[Any, Any]:
    """The configuration, and the class that makes its model. For T5's family that leaves out the decoder."""
    config = transformers.AutoConfig.for_model(**plain_config(settings))
    encoders = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    found = (encoders if type(config) in encoders else transformers.MODEL_MAPPING)[type(config)]
    return config, found[0] if isinstance(found, tuple) else found


def _encoder_of(model: Any) -> Any:
    return model.get_encoder() if hasattr(model, "decoder") else model


def empty_model(settings: dict[str, Any]) -> Any:
    """Its parameters hold no values yet."""
    with quietly(), no_init_weights():
        config, kind = _classes(settings)
        return _encoder_of(kind(config))


def pretrained_model(folder: Path, settings: dict[str, Any]) -> tuple[Any, list[str]]:
    """With the names of the weights that the folder lacks, which transformers fills at random."""
    with quietly(), torch.random.fork_rng(devices=[]):
        config, kind = _classes(settings)
        # It is given tensors and no folder, so that no file there can make it load anything else.
        model, loading = kind.from_pretrained(
            None,
            config=config,
            state_dict=read_tensors(folder),
            dtype=torch.float32,
            output_loading_info=True,
        )
    return _encoder_of(model), sorted(loading["missing_keys"])


def converted_tokenizer(
    name: str, folder: Path, settings: dict[str, Any], is_cased: Callable[[], bool]
) -> str:
    """For an encoder without tokenizer.json, such as one with only a SentencePiece model."""
    options = {"do_lower_case": not is_cased()} if (folder / "vocab.txt").is_file() else {}
    advice = f"The encoder {name!r} has no tokenizer.json, and its"
    try:
        with quietly():
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True, **options
            )
    except (ImportError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        kind = settings.get("tokenizer_class") or "tokenizer"
        raise InputError(f"{advice} {kind} cannot be converted to one: {cause}") from None
    if not isinstance(tokenizer, transformers.TokenizersBackend):
        raise InputError(f"{advice} {type(tokenizer).__name__} cannot be converted to one.")
    return tokenizer.backend_tokenizer.to_str()
