"""A small random encoder of each supported family, saved by transformers with its own kind of tokenizer."""

import string

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from support.studies import VOCABULARY

FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta")
# Run by transformers. Each with what sets its published models apart.
OTHER_FAMILIES = {
    "modernbert": {"local_attention": 8, "global_attn_every_n_layers": 2, "pad_token_id": 0}
    | {"cls_token_id": 2, "bos_token_id": 2, "sep_token_id": 3, "eos_token_id": 3},
    "mpnet": {},
    "deberta-v2": {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}
    | {"share_att_key": True, "norm_rel_ebd": "layer_norm", "position_biased_input": False},
    "deberta": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "electra": {"embedding_size": 16},
}
CHARACTERS = string.ascii_lowercase + string.digits + string.punctuation
ROBERTA_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
# Our name for each part of a layer, then BERT's and DistilBERT's.
LAYER_PARTS = [
    ("query", "attention.self.query", "attention.q_lin"),
    ("key", "attention.self.key", "attention.k_lin"),
    ("value", "attention.self.value", "attention.v_lin"),
    ("attention_out", "attention.output.dense", "attention.out_lin"),
    ("attention_norm", "attention.output.LayerNorm", "sa_layer_norm"),
    ("expand", "intermediate.dense", "ffn.lin1"),
    ("contract", "output.dense", "ffn.lin2"),
    ("output_norm", "output.LayerNorm", "output_layer_norm"),
]


def make_tokenizer(family):
    if family == "deberta-v2":
        pieces = ["▁", *CHARACTERS, *(f"▁{word}" for word in VOCABULARY[5:])]
        vocab = [(piece, 0.0) for piece in VOCABULARY[:5]] + [(piece, -3.0) for piece in pieces]
        return transformers.DebertaV2Tokenizer(vocab=vocab)
    if family == "mpnet":
        pieces = dict.fromkeys([*ROBERTA_SPECIALS, "[UNK]", *VOCABULARY[5:], *CHARACTERS])
        return transformers.MPNetTokenizer(vocab={piece: number for number, piece in enumerate(pieces)})
    if family == "roberta":
        pieces = [*ROBERTA_SPECIALS, *sorted(ByteLevel.alphabet()), "Ġw", "oo"]
        vocab = {piece: number for number, piece in enumerate(pieces)}
        return transformers.RobertaTokenizer(vocab=vocab, merges=[("Ġ", "w"), ("o", "o")])
    if family == "xlm-roberta":
        pieces = ["▁", *CHARACTERS, *(f"▁{word}" for word in VOCABULARY[5:])]
        vocab = [(piece, 0.0) for piece in ROBERTA_SPECIALS] + [(piece, -3.0) for piece in pieces]
        return transformers.XLMRobertaTokenizer(vocab=vocab)
    pieces = dict.fromkeys([*VOCABULARY, *CHARACTERS, *(f"##{character}" for character in CHARACTERS)])
    kind = transformers.BertTokenizer if family in ("bert", "electra") else transformers.DistilBertTokenizer
    return kind(vocab={piece: number for number, piece in enumerate(pieces)})


def make_family(folder, family, **settings):
    tokenizer = make_tokenizer(family)
    tokenizer.save_pretrained(folder)
    vocab = tokenizer.get_vocab()
    if family == "bert":
        (folder / "vocab.txt").write_text("\n".join(sorted(vocab, key=vocab.get)) + "\n")
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    shape |= {"hidden_dim" if family == "distilbert" else "intermediate_size": 48}
    if "roberta" in family:  # Published models have one segment or two, and use only the first.
        shape |= {"type_vocab_size": 1 if family == "roberta" else 2, "layer_norm_eps": 1e-5}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(vocab),
        max_position_embeddings=66,
        **shape | OTHER_FAMILIES.get(family, {}) | settings,
    )
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config)
    with torch.no_grad():  # As created, biases are 0, norms 1 and attention flat, which would hide mistakes.
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def under_our_names(tensors):
    """Tensors named by transformers, under our encoder's names. Written apart from the loader it checks."""
    ours = {
        "words": tensors["embeddings.word_embeddings.weight"],
        "positions": tensors["embeddings.position_embeddings.weight"],
        "segments": tensors.get("embeddings.token_type_embeddings.weight"),
    }
    for kind in ("weight", "bias"):
        ours[f"embedding_norm.{kind}"] = tensors[f"embeddings.LayerNorm.{kind}"]
        ours[f"pooler.{kind}"] = tensors.get(f"pooler.dense.{kind}")
        for layer in range(2):
            for part, bert, distilbert in LAYER_PARTS:
                ours[f"layers.{layer}.{part}.{kind}"] = tensors.get(
                    f"encoder.layer.{layer}.{bert}.{kind}",
                    tensors.get(f"transformer.layer.{layer}.{distilbert}.{kind}"),
                )
            parts = [ours.pop(f"layers.{layer}.{part}.{kind}") for part in ("query", "key", "value")]
            ours[f"layers.{layer}.qkv.{kind}"] = torch.cat(parts)
    return ours
