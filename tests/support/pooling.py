"""Tiny embedders and classifiers, and what transformers says they should give."""

import json
import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from .models import save_byte_tokenizer

TEXTS = ["a", "the quick brown fox", "jumps over", "[PAD] lazy dogs " * 4, "jumps ever"]
_SIZES = {
    "vocab_size": 259,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 130,
    "initializer_range": 0.2,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
DECODER = {"num_key_value_heads": 2, "head_dim": 12}


def save_pooling_model(folder, family="bert", auto="AutoModel", *, seed=0, **overrides):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **_SIZES | overrides)
    model = getattr(transformers, auto).from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" in name.lower() or "bias" in name:  # constants would hide a mix-up
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    (save_byte_tokenizer if "num_key_value_heads" in overrides else _save_word_pieces)(folder)
    return folder


def save_classifier(folder, family="bert", labels=("no", "maybe", "yes"), **overrides):
    auto, names = "AutoModelForSequenceClassification", dict(enumerate(labels))
    return save_pooling_model(folder, family, auto, id2label=names, **overrides)


def _save_word_pieces(folder):
    specials, letters = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"], list(string.ascii_lowercase)
    pieces = specials + letters + [f"##{letter}" for letter in letters]
    tokenizer = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.add_special_tokens(specials)
    named = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    transformers.TokenizersBackend(tokenizer_object=tokenizer, **named).save_pretrained(folder)


def save_modules(folder, *modules, **files):
    """sentence-transformers' files. A module is its kind and its config."""
    listed = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for index, (kind, config) in enumerate(modules, 1):
        listed.append({"type": f"sentence_transformers.models.{kind}", "path": f"{index}_{kind}"})
        (folder / f"{index}_{kind}").mkdir(exist_ok=True)
        (folder / f"{index}_{kind}" / "config.json").write_text(json.dumps(config))
    for name, content in {"modules": listed, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@torch.inference_mode()
def plain_outputs(folder, texts, auto="AutoModel", **cutting):
    """Each text's states, or a classifier's logits. A text may be a pair."""
    model = getattr(transformers, auto).from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer = transformers.TokenizersBackend.from_pretrained(folder)
    typed = getattr(model.config, "type_vocab_size", 0) > 1
    options = {"return_tensors": "pt", "return_token_type_ids": typed, **cutting}
    return [model(**tokenizer([text], **options))[0][0] for text in texts]


def plain_logits(folder, texts, **cutting):
    return torch.stack(
        plain_outputs(folder, texts, "AutoModelForSequenceClassification", **cutting)
    )


def plain_embeddings(folder, texts, **cutting):
    """Of an encoder that has no files of sentence-transformers'."""
    means = torch.stack([states.mean(0) for states in plain_outputs(folder, texts, **cutting)])
    return torch.nn.functional.normalize(means)


def assert_near(actual, expected):
    torch.testing.assert_close(torch.tensor(actual), expected, atol=1e-4, rtol=0)
