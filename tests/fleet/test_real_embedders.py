"""Real embedders and rerankers against sentence-transformers, and the manual's example."""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from batonkv.bench import embeddings
from batonkv.engine import LLM, PoolingParams
from support.clients import beside_ours
from support.fleet import Process
from support.pooling import assert_near, save_pooling_model

pytestmark = pytest.mark.real

MINI, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "",
    "What is the capital of France?",
    "  Paris is the capital and largest city of France.\r\n",
    "Größe, 東京 and 🦉; [SEP] is spelt out here, and so is <pad>.",
    "A page that is longer than any of these models reads. " * 60,
]
CUT = {"truncate_prompt_tokens": -1, "use_tqdm": False}


@pytest.fixture
def peer(monkeypatch):
    monkeypatch.syspath_prepend(beside_ours("sentence-transformers"))
    return import_module("sentence_transformers")


def load(model):
    return LLM(model, dtype="float32", threads=1)


@pytest.mark.parametrize(
    "model", [MINI, "intfloat/e5-small-v2", "sentence-transformers/all-mpnet-base-v2"]
)
def test_embeddings_match_sentence_transformers(peer, model):
    ours = [each.outputs.embedding for each in load(model).embed(TEXTS, **CUT)]
    assert_near(ours, peer.SentenceTransformer(model).encode(TEXTS, convert_to_tensor=True))


def test_scores_match_sentence_transformers(peer):
    pairs = [(query, document) for query in TEXTS[1::3] for document in TEXTS[1:]]
    ours = [each.outputs.score for each in load(RERANKER).score(*zip(*pairs, strict=True), **CUT)]
    assert_near(ours, peer.CrossEncoder(RERANKER).predict(pairs, convert_to_tensor=True))


def test_a_model_that_sentence_transformers_has_saved_matches_it(peer, tmp_path):
    modules = import_module("sentence_transformers.sentence_transformer.modules")
    trunk = modules.Transformer(str(save_pooling_model(tmp_path / "trunk")), max_seq_length=20)
    pooling = modules.Pooling(48, ("weightedmean", "max", "cls"), include_prompt=False)
    head = modules.Dense(144, 32), modules.Dense(32, 16, False, torch.nn.Identity())
    theirs = peer.SentenceTransformer(
        modules=[trunk, pooling, *head, modules.Normalize()], prompts={"query": "find "}
    )
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    texts, params = ["a", "many more words than it reads"], PoolingParams(prompt_name="query")
    ours = load(tmp_path / "saved").embed(texts, pooling_params=params, **CUT)
    expected = theirs.encode(texts, prompt_name="query", convert_to_tensor=True)
    assert_near([each.outputs.embedding for each in ours], expected)


def test_the_benchmark_runs(peer, tmp_path, capsys):
    embeddings.main(str(save_pooling_model(tmp_path)), texts=8, median_words=5, clients=2)
    assert "One a call; 2 clients" in capsys.readouterr().out


def test_the_manuals_example_retrieves_reranks_and_chats_through_one_url():
    page = (Path(__file__).parents[2] / "docs/embeddings.md").read_text()
    command, script = re.search(r"```sh\n(.*?)```.*?```python\n(.*?)```", page, re.DOTALL).groups()
    with Process(*command.replace("\\", "").split()[1:], names=()) as server:
        script = script.replace("http://127.0.0.1:8000", server.wait_ready().url)
        passage, answer = subprocess.check_output([sys.executable, "-c", script], text=True).split(
            "\n", 1
        )
    assert passage == "The office closes at 6 pm on weekdays." and "6" in answer
