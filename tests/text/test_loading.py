"""Tokenizers that transformers does not hand over as the tokenizers library would read them."""

import json

import pytest
import tokenizers
from transformers import AutoTokenizer, dynamic_module_utils

from batonkv.common.errors import StartupError
from batonkv.text.chat import Function
from batonkv.text.formats.kimi import KIMI_K2
from batonkv.text.tokenizer import Tokenizer
from support.replies import Model, save_tokenizer, template_of

TEXT = "the cat,  then the hat\n\t界🦉 2048"

# As Kimi's is: a class in the model's folder, around tiktoken, with a pattern of set operations.
TIKTOKEN_CLASS = r"""
import tiktoken
from transformers import PreTrainedTokenizer

PIECES = [bytes([byte]) for byte in range(256)] + [b"th", b"the", b" the", b"at", b"20"]
PATTERN = r"[\p{Han}]+| ?[\p{L}&&[^\p{Han}]]+|\p{N}{1,3}|\s+(?!\S)|\s+|."


class OwnTokenizer(PreTrainedTokenizer):
    def __init__(self, added_tokens_decoder, **settings):
        self.ids = {str(text): token for token, text in added_tokens_decoder.items()}
        ranks = {piece: token for token, piece in enumerate(PIECES)}
        self.model = tiktoken.Encoding(
            "own", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=self.ids
        )
        super().__init__(added_tokens_decoder=added_tokens_decoder, **settings)

    vocab_size = len(PIECES)

    def get_vocab(self):
        return dict(self.ids)

    def encode(self, text):
        return self.model.encode(text, allowed_special="all")
"""


def test_a_byte_level_tokenizer_that_names_llama_2s_class_keeps_its_spaces(tmp_path):
    """As DeepSeek-R1-Distill-Llama's files do."""
    config = save_tokenizer(tmp_path) / "tokenizer_config.json"
    named = {"tokenizer_class": "LlamaTokenizerFast", "legacy": True, "add_bos_token": False}
    config.write_text(json.dumps({"eos_token": "<|im_end|>"} | named))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    ours = Tokenizer.load(tmp_path)
    tokens = ours.encode(TEXT)
    assert (
        tokens == tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(TEXT).ids
    )
    assert ours.decode(tokens) == TEXT


def test_a_tokenizer_around_tiktoken_is_loaded_if_its_code_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    markers = ["<|im_end|>", KIMI_K2.opener, KIMI_K2.closer, "<|tool_call_begin|>"]
    config = {
        "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]},
        "tokenizer_class": "OwnTokenizer",
        "eos_token": markers[0],
        "added_tokens_decoder": {
            token: {"content": text, "special": text == markers[0]}
            for token, text in enumerate(markers, 261)
        },
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(TIKTOKEN_CLASS)
    with pytest.raises(StartupError, match="cannot load the tokenizer"):
        Tokenizer.load(tmp_path)

    model = Model(tmp_path, template_of(KIMI_K2), trust_remote_code=True)
    call = KIMI_K2.write([{"name": "f", "arguments": {"text": TEXT}}])
    theirs = AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=True)
    assert model.tokens(TEXT + call) == theirs.encode(TEXT + call)
    form = model.form(tools=[Function("f", parameters={"type": "object"})], tool_choice="required")
    assert model.allows(form, call) and not model.allows(form, TEXT)
    assert model.read(form, call) == ("", "", [("f", {"text": TEXT})])
