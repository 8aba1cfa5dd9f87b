"""An encoder's tokenizer and weights, in each form in which they are published."""

import json
import shutil

import pandas as pd
import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file
from support.encoder_families import make_family, make_tokenizer
from support.training import make_spec
from tokenizers import Tokenizer as Backend

from tunesemble.core.data.tokens import Tokenizer
from tunesemble.core.errors import InputError
from tunesemble.core.models.model import initial_weights
from tunesemble.core.models.pretrained import find_pretrained, locate
from tunesemble.core.store.storage import Storage
from tunesemble.search.cluster.shared_encoders import share_encoders

TEXT = "A good[ACME] ball, [acme] Widgetco and WIDGETCO"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """With spare rows in their embedding tables."""
    folders = {}
    for family in ("bert", "roberta", "xlm-roberta", "mpnet"):
        folders[family] = make_family(tmp_path_factory.mktemp(family), family)
        model = transformers.AutoModel.from_pretrained(folders[family])
        model.resize_token_embeddings(model.config.vocab_size + 2, mean_resizing=False)
        model.save_pretrained(folders[family])
    return folders


def copy(folder, target, *without):
    return shutil.copytree(folder, target / "copy", ignore=shutil.ignore_patterns(*without))


def our_ids(folder, text):
    tokenizer = Tokenizer(find_pretrained(str(folder)).tokenizer_json)
    return tokenizer.tokenise(pd.DataFrame({"text_a": [text]}))[0].ids.tolist()


def their_ids(folder, text, **options):
    return transformers.AutoTokenizer.from_pretrained(folder, **options).encode(
        text, add_special_tokens=False
    )


def with_added_tokens(family):
    tokenizer = make_tokenizer(family)
    tokenizer.add_special_tokens({"extra_special_tokens": ["[ACME]"]})
    tokenizer.add_tokens(["widgetco"])
    return tokenizer


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "mpnet"])
def test_added_tokens_are_matched_and_control_tokens_stay_text(originals, tmp_path, family):
    folder, theirs = copy(originals[family], tmp_path), with_added_tokens(family)
    theirs.save_pretrained(folder)
    assert our_ids(folder, TEXT) == their_ids(folder, TEXT)
    assert our_ids(folder, TEXT).count(theirs.convert_tokens_to_ids("[ACME]")) == 1
    for token in (theirs.sep_token, theirs.cls_token, theirs.pad_token, theirs.mask_token):
        assert theirs.convert_tokens_to_ids(token) not in our_ids(folder, f"a {token} a")


@pytest.mark.parametrize("form", ["added_tokens.json", "added_tokens_decoder"])
def test_tokens_added_beside_vocab_txt_are_matched(originals, tmp_path, form):
    folder, size = copy(originals["bert"], tmp_path, "tokenizer*"), len(make_tokenizer("bert"))
    decoder = {
        size: {"content": "[ACME]", "special": True, "normalized": False},
        size + 1: {"content": "widgetco", "special": False, "normalized": True},
    }
    files = {"tokenizer_config.json": {"added_tokens_decoder": decoder}}
    if form == "added_tokens.json":
        files = {
            form: {"widgetco": size + 1, "[ACME]": size},
            "special_tokens_map.json": {"additional_special_tokens": ["[ACME]"]},
        }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    assert our_ids(folder, TEXT) == with_added_tokens("bert").encode(TEXT, add_special_tokens=False)


def test_a_tokenizer_without_extras_is_kept_byte_for_byte(originals):
    unchanged = Backend.from_file(str(originals["roberta"] / "tokenizer.json")).to_str()
    assert find_pretrained(str(originals["roberta"])).tokenizer_json == unchanged


@pytest.mark.parametrize("cased", [True, False])
def test_vocab_txt_without_settings_keeps_case_if_it_has_capitals(originals, tmp_path, cased):
    folder = copy(originals["bert"], tmp_path, "tokenizer*")
    if cased:
        (folder / "vocab.txt").write_text((folder / "vocab.txt").read_text() + "Ball\nGood\n")
    ids = our_ids(folder, "Ball ball")
    assert ids == their_ids(folder, "Ball ball", do_lower_case=not cased)
    assert (ids[0] != ids[1]) == cased


def test_a_sentencepiece_model_alone_is_converted(tmp_path):
    """As DeBERTa-v3 is published."""
    folder = make_family(tmp_path, "deberta-v2")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false, "vocab_type": "spm"}')
    ids = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
    pieces = {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
    with (folder / "spm.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([TEXT]),
            model_writer=file,
            vocab_size=40,
            hard_vocab_limit=False,
            **ids | pieces,
        )
    assert our_ids(folder, TEXT) == sentencepiece.SentencePieceProcessor(str(folder / "spm.model")).encode(
        TEXT
    )


def test_a_tokenizer_larger_than_the_embedding_table_is_refused(originals, tmp_path):
    folder, tokenizer = copy(originals["bert"], tmp_path), with_added_tokens("bert")
    tokenizer.add_tokens(["onemore"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(InputError, match=f"{len(tokenizer)} tokens, but embeddings for only"):
        find_pretrained(str(folder))


def weights_of(folder):
    return initial_weights(make_spec(folder, {"pooling": "pooler"}), find_pretrained(str(folder)))


@pytest.mark.parametrize("family", ["roberta", "mpnet"])
@pytest.mark.parametrize("form", ["bin", "legacy bin", "sharded bin", "sharded safetensors"])
def test_every_form_of_weights_loads_here_and_on_a_cluster(originals, tmp_path, family, form):
    folder = copy(originals[family], tmp_path, "model.safetensors")
    tensors = load_file(originals[family] / "model.safetensors")
    if form == "sharded safetensors":
        model = transformers.AutoModel.from_pretrained(originals[family])
        model.save_pretrained(folder, max_shard_size="50kB")
        assert len(list(folder.glob("*.safetensors"))) > 1
    elif form == "sharded bin":
        shards = {name: f"pytorch_model-{place % 2}.bin" for place, name in enumerate(tensors)}
        for shard in set(shards.values()):
            torch.save({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
        (folder / "pytorch_model.bin.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": shards})
        )
    else:
        torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=form == "bin")
    (places,) = share_encoders(Storage(tmp_path / "study"), [locate(str(folder))]).values()
    shutil.rmtree(folder)
    shared = json.loads(places)[str(folder)]
    torch.testing.assert_close(weights_of(shared), weights_of(originals[family]), rtol=0, atol=0)


@pytest.mark.parametrize(("shard", "message"), [("gone.safetensors", "has no gone"), ("../x", "outside its")])
def test_a_shard_that_is_not_in_the_folder_is_named(originals, tmp_path, shard, message):
    folder = copy(originals["bert"], tmp_path, "model.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(InputError, match=message):
        find_pretrained(str(folder))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_pickled_code_is_never_run(originals, tmp_path, family, zipped):
    class MakesFolder:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    folder = copy(originals[family], tmp_path, "model.safetensors")
    torch.save({"weight": MakesFolder()}, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match="such code is never run"):
        find_pretrained(str(folder))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("model_type", ["novel", "mpnet"])
def test_an_encoders_own_code_is_never_run(originals, tmp_path, model_type):
    folder = copy(originals["mpnet"], tmp_path)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text()) | {"model_type": model_type}
    config |= {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config | {"attn_implementation": "own"}))
    if model_type == "novel":
        with pytest.raises(InputError, match="needs code of its own, which is never run"):
            find_pretrained(str(folder))
    else:
        torch.testing.assert_close(weights_of(folder), weights_of(originals["mpnet"]), rtol=0, atol=0)
    assert not (tmp_path / "ran").exists()
