"""The encoder against transformers, for every supported family."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.encoder_families import FAMILIES, make_family, under_our_names
from support.training import DEVICE, assert_close, make_spec, make_trainer, named_values, run, train_data

from tunesemble.core.data.tokens import Tokenizer
from tunesemble.core.errors import InputError
from tunesemble.core.models.inference import load_model, pool_all, predict_pooled
from tunesemble.core.models.minbert.dropout import NO_DROPOUT, PERIOD, Dropout, MaskDropout
from tunesemble.core.models.minbert.packing import pack
from tunesemble.core.models.model import Model, initial_weights
from tunesemble.core.models.pretrained import find_pretrained

FIRST = ["a good ball", "rain", "w1 w2 w3 w4 w5 w6 w7 w8 w9 bread", "same same", "w3 w17 a w20", "good"]
SECOND = ["w5", "a ball w30 w31 w32 w33 w34", "good", "same", "bread bread w2", "rain a"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: make_family(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


def our_model(folder, values=None):
    model = Model(make_spec(folder, {"tasks": ["topic"]} | (values or {})))
    return model.adopt(initial_weights(model.spec, find_pretrained(str(folder))), DEVICE, torch.float32)


def our_sides(folder, texts):
    tokenizer = Tokenizer(find_pretrained(str(folder)).tokenizer_json)
    examples = pd.DataFrame(dict(zip(("text_a", "text_b"), texts, strict=False)))
    return tokenizer.sequences(tokenizer.tokenise(examples), "cross", 60)


def our_packed(folder, texts):
    return pack(our_sides(folder, texts), np.arange(len(texts[0])), DEVICE)


def our_hidden(folder, texts):
    encoder, packed = our_model(folder).encoder, our_packed(folder, texts)
    return encoder(encoder.embed(packed), packed)[: packed.starts[-1]].cpu()


def reference(folder, texts):
    """The transformers model, its output, and which places of the padded batch are real."""
    model = transformers.AutoModel.from_pretrained(folder).eval()
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt")
    return model, model(**inputs), inputs["attention_mask"].bool()


@pytest.mark.parametrize("texts", [[FIRST], [FIRST, SECOND]], ids=["single", "pair"])
@pytest.mark.parametrize("family", FAMILIES)
def test_hidden_states_match_transformers(folders, family, texts):
    _, output, real = reference(folders[family], texts)
    expected = output.last_hidden_state[real]
    torch.testing.assert_close(our_hidden(folders[family], texts), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "pooling"),
    [(f, p) for f in FAMILIES for p in ("first", "mean", "pooler") if (f, p) != ("distilbert", "pooler")],
)
def test_pooled_vectors_and_their_gradients_match_transformers(folders, family, pooling):
    folder = folders[family]
    theirs, output, real = reference(folder, [FIRST, SECOND])
    hidden = output.last_hidden_state
    expected = {
        "first": hidden[:, 0],
        "mean": (hidden * real[..., None]).sum(1) / real.sum(1, keepdim=True),
        "pooler": output.get("pooler_output"),
    }[pooling]
    ours = our_model(folder, {"pooling": pooling}).requires_grad_()
    pooled = ours.pool(0, our_packed(folder, [FIRST, SECOND])).cpu()
    torch.testing.assert_close(pooled, expected, rtol=0, atol=1e-4)

    direction = torch.randn(pooled.shape, generator=torch.Generator().manual_seed(0))
    pooled.backward(direction)
    expected.backward(direction)
    gradients = under_our_names({name: p.grad for name, p in theirs.named_parameters()})
    for name, parameter in ours.encoder.named_parameters():
        # RoBERTa's position table starts with rows that ours leaves out.
        assert_close(parameter.grad.to_dense(), gradients[name][-len(parameter) :])


def test_old_checkpoints_load(folders, tmp_path):
    """A `bert.` prefix, gamma and beta, a pretraining head, no `model_type`, and vocab.txt alone."""
    source = folders["bert"]
    renamed = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in load_file(source / "model.safetensors").items()
    }
    save_file(renamed | {"cls.predictions.bias": torch.zeros(3)}, tmp_path / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    del config["model_type"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    shutil.copy(source / "vocab.txt", tmp_path)
    assert torch.equal(our_hidden(tmp_path, [FIRST, SECOND]), our_hidden(source, [FIRST, SECOND]))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", {"model_type": "novel"}, "is a 'novel' model, which transformers"),
        ("config.json", {"model_type": "mpnet"}, "lacks weights that a 'mpnet' model has"),
        ("config.json", {"hidden_act": "relu", "quantization_config": {"bits": 4}}, "is quantised"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"hidden_size": "wide"}, "damaged"),
        ("config.json", "[]", "damaged"),
        ("model.safetensors", "half a download", "damaged"),
        ("tokenizer.json", "half a download", "damaged"),
        ("tokenizer_config.json", '{"tokenizer_class": "BertJapaneseTokenizer"}', "BertJapaneseTokenizer"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("vocab.txt", None, "neither tokenizer.json nor vocab.txt"),
    ],
)
def test_unusable_encoders_are_refused_by_name(encoder, tmp_path, file, content, message):
    folder = shutil.copytree(encoder, tmp_path / "mine")
    if isinstance(content, dict):
        content = json.dumps(json.loads((folder / file).read_text()) | content)
    if content is None:
        (folder / file).unlink()
    else:
        (folder / file).write_text(content)
    with pytest.raises(InputError, match=f"mine.*{message}"):
        find_pretrained(str(folder))


def test_a_missing_pooler_is_refused(folders):
    with pytest.raises(InputError, match="no pretrained pooler"):
        make_spec(folders["distilbert"], {"pooling": "pooler"})


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("auto", 5e-4)])
@pytest.mark.parametrize("values", [{}, {"pairs": "cosine", "adapter": "pal", "adapter_size": 24}])
@pytest.mark.slow
def test_a_prediction_does_not_depend_on_its_batch(folders, values, precision, tolerance):
    trainer = make_trainer(folders["bert"], values | {"precision": precision, "tasks": ["match"]})
    run(trainer)
    spec = trainer.learner.spec
    model, sides = load_model(spec, trainer.learner.stored_weights(), DEVICE), train_data(spec)[0].sides
    together = predict_pooled(model, 0, pool_all(model, 0, sides))
    assert together[:, 1].std() > 10 * tolerance
    for row in range(0, len(together), 4):
        alone = model.pool(0, pack(sides, np.array([row]), DEVICE, share_rows=False))[:, None]
        np.testing.assert_allclose(predict_pooled(model, 0, alone)[0], together[row], atol=tolerance)


@pytest.mark.parametrize("words", [[6, 6], [6], [6, 5], [14, 6, 6], [30, 1, 1, 0]])
@pytest.mark.parametrize("pooling", ["mean", "first"])
def test_grids_with_few_or_no_spare_cells(folders, words, pooling):
    texts = [[" ".join(["good"] * count) for count in words]]
    theirs, output, real = reference(folders["bert"], texts)
    ours, packed = our_model(folders["bert"]).requires_grad_(), our_packed(folders["bert"], texts)
    ours.encoder.pool(pooling, ours.encoder.embed(packed), packed, NO_DROPOUT, None).square().sum().backward()
    pooled = real if pooling == "mean" else real & (torch.arange(real.shape[1]) == 0)
    ((output.last_hidden_state * pooled[..., None]).sum(1) / pooled.sum(1, True)).square().sum().backward()
    assert_close(ours.encoder.words.grad.to_dense(), theirs.embeddings.word_embeddings.weight.grad)


def test_the_first_tokens_shortcut_holds_when_attention_does_not_add_up_to_one(folders):
    class Halving(Dropout):
        def __call__(self, values, site):
            return values / 2

    encoder, packed = our_model(folders["bert"]).encoder, our_packed(folders["bert"], [FIRST, SECOND])
    embedded = encoder.embed(packed)
    expected = encoder(embedded, packed, Halving())[packed.starts[:-1]]
    assert_close(encoder(embedded, packed, Halving(), first_only=True), expected)


def test_pal_matches_a_literal_reference(folders):
    folder, size, heads = folders["bert"], 24, 12
    ours = our_model(folder, {"adapter": "pal", "adapter_size": size})
    pal = {name: value.mul_(15).add_(0.01).cpu() for name, value in ours.adapters[0].named_parameters()}

    def dense(name, values):
        return values @ pal[f"{name}.weight"].T + pal[f"{name}.bias"]

    def term(number, hidden):
        qkv = dense(f"qkv.{number}", dense("encode", hidden[0]))
        query, key, value = qkv.view(-1, 3, heads, size // heads).permute(1, 2, 0, 3)
        context = (query @ key.mT / (size // heads) ** 0.5).softmax(-1) @ value
        return torch.nn.functional.gelu(dense("decode", context.transpose(0, 1).flatten(1)))

    theirs, inputs = transformers.AutoModel.from_pretrained(folder).eval(), {}
    for number, layer in enumerate(theirs.encoder.layer):
        layer.register_forward_pre_hook(lambda _, given, n=number: inputs.update({n: given[0]}))
        layer.output.LayerNorm.register_forward_pre_hook(
            lambda _, given, n=number: given[0] + term(n, inputs[n])
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = [theirs(**tokenizer(text, return_tensors="pt")).last_hidden_state[0, 0] for text in FIRST]
    pooled = ours.pool(0, our_packed(folder, [FIRST]))
    assert_close(pooled, torch.stack(expected))
    assert (pooled - our_model(folder).pool(0, our_packed(folder, [FIRST]))).abs().max() > 0.1


def test_a_checkpoint_holds_trained_and_unused_words_alike(folders):
    trainer = make_trainer(folders["bert"], {"tasks": ["topic"]})
    run(trainer, 3)
    stored, used = trainer.learner.stored_weights()["encoder.words"], trainer.learner.used_words
    expected = load_file(folders["bert"] / "model.safetensors")["embeddings.word_embeddings.weight"]
    assert len(used) < len(expected)
    assert not torch.equal(stored, expected.half())
    expected[used] = named_values(trainer)["encoder.words"]
    assert torch.equal(stored, expected.half())


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_has_its_rate_and_independent_masks(rate):
    dropout, ones = MaskDropout(rate, 0, torch.float32, DEVICE), torch.ones(500, 128, device=DEVICE)
    masks = [dropout(ones, site) for site in range(-1, 7)]
    assert torch.equal(dropout.add(ones, ones, 3), 1 + masks[4])
    dropout.advance(PERIOD - 100)  # The stretch runs past the end of the mask.
    masks += [dropout(ones, 0), masks[0].roll(1, 0), masks[0].roll(1, 1)]
    masks = torch.stack(masks).flatten(1).cpu()
    np.testing.assert_allclose((masks == 0).float().mean(1), rate, atol=0.01)
    np.testing.assert_allclose(masks.mean(1), 1, atol=0.02)
    assert (masks.corrcoef() - torch.eye(len(masks))).abs().max() < 0.02
