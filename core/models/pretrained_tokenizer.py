"""An encoder's tokenizer, from whichever files it has, as the one JSON text that studies and exports keep."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, BertWordPieceTokenizer, Tokenizer

from tunesemble.core.errors import InputError
from tunesemble.core.models.encoder_files import VOCABULARIES, read_settings

# Control tokens give a sequence its structure, so no text may produce them. These keys name them.
CONTROL_KEYS = ("bos_token", "eos_token", "cls_token", "sep_token", "pad_token", "unk_token", "mask_token")
USUAL_CONTROL_TOKENS = {
    "[CLS]",
    "[SEP]",
    "[PAD]",
    "[UNK]",
    "[MASK]",
    "<s>",
    "</s>",
    "<pad>",
    "<unk>",
    "<mask>",
}
MATCHING_RULES = ("single_word", "lstrip", "rstrip", "normalized")
# A fifth of a cased vocabulary has capitals. An uncased one has only the few that someone appended.
CASED_SHARE = 0.01


def tokenizer_json(name: str, folder: Path, model_type: str) -> str:
    """Studies know a tokenizer by the digest of this text, so one that needs no change must get none."""
    settings = read_settings(folder, "special_tokens_map.json") | read_settings(
        folder, "tokenizer_config.json"
    )
    tokenizer = _base(name, folder, model_type, settings)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    _add_missing_tokens(name, tokenizer, settings, read_settings(folder, "added_tokens.json"))
    return _with_matching_extras(tokenizer, settings)


def _base(name: str, folder: Path, model_type: str, settings: dict[str, Any]) -> Tokenizer:
    if (folder / "tokenizer.json").is_file():
        return Tokenizer.from_file(str(folder / "tokenizer.json"))
    if not any((folder / file).is_file() for file in VOCABULARIES):
        raise InputError(f"The encoder {name!r} has neither tokenizer.json nor vocab.txt.")
    # Others, such as BertJapaneseTokenizer, also keep a vocab.txt but cut words by other rules.
    kind = (settings.get("tokenizer_class") or model_type).lower().removesuffix("fast")
    if (folder / "vocab.txt").is_file() and kind.removesuffix("tokenizer") in ("bert", "distilbert"):
        wordpiece = BertWordPieceTokenizer(
            str(folder / "vocab.txt"),
            lowercase=not _is_cased(folder, settings),
            strip_accents=settings.get("strip_accents"),
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        )
        return Tokenizer.from_str(wordpiece.to_str())
    from tunesemble.core.models.transformers_loading import converted_tokenizer

    return Tokenizer.from_str(
        converted_tokenizer(name, folder, settings, lambda: _is_cased(folder, settings))
    )


def _is_cased(folder: Path, settings: dict[str, Any]) -> bool:
    if "do_lower_case" in settings:
        return not settings["do_lower_case"]
    pieces = (folder / "vocab.txt").read_text(encoding="utf-8").split()
    words = [piece for piece in pieces if piece[0] not in "[<" and piece.lower() != piece.upper()]
    return sum(word != word.lower() for word in words) > CASED_SHARE * len(words)


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _add_missing_tokens(
    name: str, tokenizer: Tokenizer, settings: dict[str, Any], added_ids: dict[str, int]
) -> None:
    """Those that transformers lists beside the vocabulary, in any of the ways that its releases have had."""
    named = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    special = [_content(token) for token in (named.values() if isinstance(named, dict) else named)]
    listed: dict[int, dict[str, Any]] = {
        number: {"content": text, "normalized": text not in special} for text, number in added_ids.items()
    }
    listed |= {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
    unnumbered: list[tuple[int | None, dict[str, Any]]] = [
        (None, {"content": text, "normalized": False}) for text in special
    ]
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    known |= _control_tokens(tokenizer, settings)
    for number, token in [*sorted(listed.items()), *unnumbered]:
        if (text := token["content"]) not in known:
            known.add(text)
            tokenizer.add_tokens([AddedToken(text, **{k: token[k] for k in MATCHING_RULES if k in token})])
            if number not in (None, tokenizer.token_to_id(text)):
                raise InputError(
                    f"The encoder {name!r} gives the added token {text!r} the id {number}, but after its "
                    f"vocabulary it comes at {tokenizer.token_to_id(text)}. Save the tokenizer again."
                )


def _control_tokens(tokenizer: Tokenizer, settings: dict[str, Any]) -> set[str]:
    named = {_content(settings[key]) for key in CONTROL_KEYS if settings.get(key)}
    return USUAL_CONTROL_TOKENS | named | set(tokenizer.encode("", "").tokens)


def _with_matching_extras(tokenizer: Tokenizer, settings: dict[str, Any]) -> str:
    """Texts are tokenised with special tokens turned off, so only control tokens may keep that mark."""
    control = _control_tokens(tokenizer, settings)
    original, added = tokenizer.to_str(), tokenizer.get_added_tokens_decoder().values()
    if all(token.content in control for token in added):
        return original
    whole = json.loads(original)
    if whole["model"]["type"] == "Unigram":
        # Tokens outside the vocabulary are numbered as they are read. Control tokens join those when their
        # pieces are hidden from texts, so they come last.
        whole["added_tokens"].sort(key=lambda token: token["id"] < len(whole["model"]["vocab"]))
    for token in whole["added_tokens"]:
        token["special"] &= token["content"] in control
    return original if whole == json.loads(original) else json.dumps(whole, ensure_ascii=False)


def table_rows_needed(tokenizer_json: str) -> int:
    whole = json.loads(tokenizer_json)
    vocabulary = whole["model"]["vocab"]  # Unigram lists its pieces; other models map them to ids.
    last = max(vocabulary.values()) if isinstance(vocabulary, dict) else len(vocabulary) - 1
    return 1 + max([last, *(token["id"] for token in whole["added_tokens"])])
