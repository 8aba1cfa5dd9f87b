"""Token ids, segments and truncation against the tokenizers of transformers."""

import json
import shutil
from itertools import product
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import transformers
from support.encoder_families import FAMILIES, make_family, make_tokenizer

from tunesemble.core.data.tokens import Ragged, Tokenizer
from tunesemble.core.models.pretrained import find_pretrained

TEXTS = ["rain", "A GOOD café!", " two  spaces\tand 東京 😀", *(" ".join(["w1"] * n) for n in range(2, 12))]
PAIRS = [list(side) for side in zip(*product(TEXTS, TEXTS), strict=True)]


def tokenizer_of(family):
    return Tokenizer(make_tokenizer(family).backend_tokenizer.to_str())


def sequences(tokenizer, texts, max_length, pairs="cross"):
    examples = pd.DataFrame(dict(zip(("text_a", "text_b"), texts, strict=False)))
    return tokenizer.sequences(tokenizer.tokenise(examples, max_length), pairs, max_length)


def rows(side):
    return [row.tolist() for row in np.split(side.tokens.ids, side.tokens.starts[1:])]


@pytest.mark.slow
@pytest.mark.parametrize("max_length", [8, 13, 16, 200])
@pytest.mark.parametrize("texts", [[TEXTS], PAIRS], ids=["single", "pair"])
@pytest.mark.parametrize("family", FAMILIES)
def test_sequences_match_transformers(family, texts, max_length):
    tokenizer = make_tokenizer(family)
    expected = tokenizer(*texts, truncation=True, max_length=max_length, return_token_type_ids=True)
    (side,) = sequences(tokenizer_of(family), texts, max_length)
    assert rows(side) == expected["input_ids"]
    assert side.boundaries.tolist() == [segments.count(0) for segments in expected["token_type_ids"]]
    assert side.truncated.tolist() == [len(ids) > max_length for ids in tokenizer(*texts)["input_ids"]]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_row_that_surely_fits_is_never_cut(family):
    random, tokenizer = np.random.default_rng(0), tokenizer_of(family)
    texts = [
        ["".join(random.choice([*"a!,z9 ", "😀"], random.integers(9))) for _ in range(500)] for _ in range(2)
    ]
    fits = tokenizer.surely_fits(pd.DataFrame({"text_a": texts[0], "text_b": texts[1]}), 12)
    lengths = np.array([len(ids) for ids in make_tokenizer(family)(*texts)["input_ids"]])
    assert fits.sum() > 50 and lengths[fits].max() <= 12 < lengths.max()


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_long_texts_keep_the_tokens_that_they_would_have_had_whole(family, monkeypatch):
    monkeypatch.setattr("tunesemble.core.data.tokens.CHUNK_TEXTS", 16)
    monkeypatch.setattr("tunesemble.core.data.tokens.BATCH_CHARACTERS", 3000)
    random = np.random.default_rng(0)
    # Words with few tokens for their length make the first look at a text too short.
    kinds = (["good ", "w1", "  ", "\n", "東京", "!"], ["x" * 150, " ", " " * 90], ["ab", "\x00", "é"])
    texts = [["".join(random.choice(kinds[n % 3], random.integers(300))) for n in range(45)] for _ in "ab"]
    tokenizer, theirs = tokenizer_of(family), make_tokenizer(family)
    stored = tokenizer.tokenise(pd.DataFrame({"text_a": texts[0], "text_b": texts[1]}), 17)
    assert max(side.lengths.max() for side in stored) == 18
    wholes = [theirs(side, add_special_tokens=False)["input_ids"] for side in texts]
    wholes = [Ragged(np.concatenate(side).astype(int), np.array([*map(len, side)])) for side in wholes]
    for pairs, max_length in product(("cross", "concat"), (12, 16, 17)):
        both = (tokenizer.sequences(given, pairs, max_length) for given in (stored, wholes))
        for ours, expected in zip(*both, strict=True):
            assert rows(ours) == rows(expected)
            assert ours.truncated.tolist() == expected.truncated.tolist()


def test_only_the_start_of_a_long_text_is_tokenised():
    tokenizer, read = tokenizer_of("bert"), []
    encode = tokenizer.backend.encode_batch_fast
    tokenizer.backend = SimpleNamespace(encode_batch_fast=lambda t, **k: read.extend(t) or encode(t, **k))
    (text,) = tokenizer.tokenise(pd.DataFrame({"text_a": ["a good ball " * 10_000] * 3}), 64)
    assert len(text.ids) == 3 * 65 and sum(map(len, read)) < 3 * 1000


def test_a_pair_encoded_apart_is_two_single_texts():
    tokenizer = make_tokenizer("bert")
    sides = sequences(tokenizer_of("bert"), PAIRS, 9, pairs="concat")
    expected = [tokenizer(texts, truncation=True, max_length=9)["input_ids"] for texts in PAIRS]
    assert [rows(side) for side in sides] == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_special_tokens_in_a_text_stay_text(family):
    tokenizer = make_tokenizer(family)
    (side,) = sequences(tokenizer_of(family), [[f"a {name} a" for name in tokenizer.all_special_tokens]], 50)
    for ids in rows(side):
        assert (ids[0], ids[-1]) == (tokenizer.cls_token_id, tokenizer.sep_token_id)
        assert not set(ids[1:-1]) & set(tokenizer.all_special_ids)


def test_an_empty_text_and_an_empty_table():
    tokenizer = tokenizer_of("bert")
    assert rows(sequences(tokenizer, [["", "a"], ["a", ""]], 8)[0]) == [[2, 3, 5, 3], [2, 5, 3, 3]]
    assert len(sequences(tokenizer, [[]], 8)[0].tokens) == 0


@pytest.mark.parametrize("lower_case", [True, False])
def test_vocab_txt_alone_follows_the_tokenizer_settings(tmp_path, lower_case):
    folder = shutil.copytree(
        make_family(tmp_path / "full", "bert"), tmp_path / "old", ignore=shutil.ignore_patterns("tokenizer*")
    )
    (folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": lower_case}))
    (side,) = sequences(Tokenizer(find_pretrained(str(folder)).tokenizer_json), PAIRS, 60)
    assert rows(side) == transformers.AutoTokenizer.from_pretrained(folder)(*PAIRS)["input_ids"]
