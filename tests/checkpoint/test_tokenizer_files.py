"""Folders that have no tokenizer.json, through a router and a node."""

import json
import shutil

import pytest
import sentencepiece
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from support.fleet import fleet
from support.models import TINY_VOCAB

TEXT = "the cat sat on 12 mats, and the dog on 345"


def save_vocabulary_and_merges(model, folder):
    Tokenizer.from_file(str(model / "tokenizer.json")).model.save(str(folder))
    return {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|im_end|>"}


def save_sentencepiece(model, folder):
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([TEXT] * 9),
            model_writer=file,
            model_type="bpe",
            vocab_size=TINY_VOCAB,
            hard_vocab_limit=False,
            minloglevel=2,
        )
    return {"tokenizer_class": "LlamaTokenizer"}


@pytest.mark.parametrize("save", [save_vocabulary_and_merges, save_sentencepiece])
def test_a_tokenizer_that_transformers_can_build_is_served(tiny_model, tmp_path, save):
    folder = tmp_path / "model"
    shutil.copytree(tiny_model, folder, ignore=shutil.ignore_patterns("tokenizer*"))
    (folder / "tokenizer_config.json").write_text(json.dumps(save(tiny_model, folder)))
    with fleet(folder, ["node"]) as (server, _):
        tokens = server.post("/tokenize", prompt=TEXT).json()["tokens"]
        assert tokens == AutoTokenizer.from_pretrained(folder).encode(TEXT)
        assert server.post("/detokenize", tokens=tokens).json()["prompt"].endswith(TEXT)
        grammar = {"ignore_eos": False, "structured_outputs": {"choice": ["cat", "dog"]}}
        assert server.complete(TEXT, **grammar).json()["choices"][0]["text"] in ("cat", "dog")
