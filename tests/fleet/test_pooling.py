"""Embeddings, scores and classes through one real router, which learns of them from their nodes."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import pytest
import torch

from support.fleet import MODEL_NAME, eventually, http, node, router
from support.pooling import (
    DECODER,
    TEXTS,
    assert_near,
    plain_embeddings,
    plain_logits,
    save_classifier,
    save_modules,
    save_pooling_model,
)

TENANTS = [
    {"name": "limited", "keys": ["limited"], "tokens_per_minute": 40},
    {"name": "ranking", "keys": ["ranking"], "models": ["reranker"]},
]


@pytest.fixture(scope="module")
def site(tiny_model, tmp_path_factory):
    make = tmp_path_factory.mktemp
    embedder = save_pooling_model(make("embedder"))
    folders = {
        "embedder": save_modules(embedder, ("Pooling", {}), ("Normalize", {})),
        "reranker": save_classifier(make("reranker"), labels=["fit"]),
        "reward": save_classifier(make("reward"), "llama", ["bad", "good"], **DECODER),
    }
    (tenants := make("tenants") / "tenants.yaml").write_text(json.dumps({"tenants": TENANTS}))
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(node(role, folders[name], names=[name]))
            for role, name in zip(
                ("prefill", "decode", "node", "node"), ("embedder", *folders), strict=True
            )
        ]
        flags = f"--tenants={tenants}", "--api-key=operator", "--node-timeout=120"
        front = stack.enter_context(router(tiny_model, nodes, *flags))

        def post(path, key="operator", **body):
            return http.post(front.url + path, json=body, headers={"x-api-key": key})

        front.wait_ready()
        for name in folders:
            eventually(lambda: post("/tokenize", model=name, prompt="a").is_success)  # noqa: B023
        eventually(lambda: front.metric("batonkv_nodes") == len(nodes))
        yield SimpleNamespace(front=front, post=post, embedders=nodes[:2], **folders)


@pytest.fixture
def client(site):
    with openai.OpenAI(base_url=f"{site.front.url}/v1", api_key="operator", max_retries=0) as api:
        yield api


def vectors(reply):
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return [each.embedding for each in reply.data]


def test_the_openai_client_gets_floats_base64_and_fewer_dimensions(site, client):
    expected, create = plain_embeddings(site.embedder, TEXTS), client.embeddings.create
    packed = create(model="embedder", input=TEXTS)  # the client asks for base64, and unpacks it
    assert_near(vectors(packed), expected)
    assert_near(vectors(create(model="embedder", input=TEXTS, encoding_format="float")), expected)
    short = create(model="embedder", input=TEXTS[1], dimensions=5)
    assert_near(vectors(short), torch.nn.functional.normalize(expected[1:2, :5]))
    assert (short.model, short.usage.prompt_tokens, short.usage.total_tokens) == (
        "embedder",
        18,
        18,
    )
    for ids in [0, 4, 2], [[0, 4, 2]]:
        assert_near(vectors(create(model="embedder", input=ids)), expected[:1])


def test_documents_are_ranked_and_long_ones_are_cut(site):
    documents = [*TEXTS, "far too long " * 50]
    pairs = [("jumps", document) for document in documents]
    expected = plain_logits(site.reranker, pairs, truncation=True, max_length=130).sigmoid()[:, 0]
    ranked = site.post("/v1/rerank", query="jumps", documents=documents).json()
    best = expected.argsort(descending=True)
    assert ranked["model"] == "reranker"  # with none named, it is preferred to the embedder
    assert [each["document"]["text"] for each in ranked["results"]] == [documents[i] for i in best]
    assert_near([each["relevance_score"] for each in ranked["results"]], expected[best])

    body = {"documents": [{"text": text} for text in documents], "return_documents": False}
    top = site.post("/v2/rerank", query="jumps", top_n=2, **body).json()["results"]
    assert [(each["index"], "document" in each) for each in top] == [(i, False) for i in best[:2]]
    for names in ("text_1", "text_2"), ("queries", "documents"):
        scores = site.post("/score", **dict(zip(names, ["jumps", TEXTS], strict=True))).json()
        assert_near([each["score"] for each in scores["data"]], expected[:-1])
    bare = site.post("/score", text_1="a", text_2="bc", add_special_tokens=False).json()
    expected = plain_logits(site.reranker, [("a", "bc")], add_special_tokens=False).sigmoid()
    assert_near([bare["data"][0]["score"]], expected[0])


def test_a_decoder_classifies_texts_and_conversations(site):
    data = site.post("/classify", model="reward", input=TEXTS).json()["data"]
    expected = plain_logits(site.reward, TEXTS).softmax(1)
    assert_near([each["probs"] for each in data], expected)
    assert [each["label"] for each in data] == [("bad", "good")[i] for i in expected.argmax(1)]
    turns = [{"role": "user", "content": "Hi"}]
    (one,) = site.post("/classify", model="reward", messages=turns, use_activation=False).json()[
        "data"
    ]
    assert_near([one["probs"]], plain_logits(site.reward, ["<|im_start|>user\nHi<|im_end|>\n"]))


@pytest.mark.parametrize(
    ("path", "body", "problem"),
    [
        ("/v1/embeddings", {}, "input: give either"),
        ("/v1/embeddings", {"input": []}, "input: must not be empty"),
        ("/v1/embeddings", {"input": [[]]}, "input[0]: must not be empty"),
        ("/v1/embeddings", {"input": ["a", 1]}, "not a mix"),
        ("/v1/embeddings", {"input": [[4], [259]]}, "input[1]: token ids must be"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "at most 2048"),
        ("/v1/embeddings", {"input": ["a", "a " * 129]}, "input[1] has 131 tokens"),
        ("/v1/embeddings", {"input": "a " * 500_000}, "has 1000000 characters"),
        ("/v1/embeddings", {"input": "a", "dimensions": 49}, "this model has 48"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "leaves no room"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 0}, "leaves no room"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "query"}, "prompt_name"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "hex"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "model": MODEL_NAME}, "cannot embed, only generate"),
        ("/v1/completions", {"prompt": "a", "model": "embedder"}, "cannot generate, only embed"),
        ("/classify", {"input": "a", "model": "embedder"}, "cannot classify"),
        ("/score", {"text_1": "a", "text_2": "b", "model": "reward"}, "cannot score"),
        ("/score", {"text_1": ["a", "b"], "text_2": "c"}, "text_1: give one text"),
        ("/score", {"text_1": "a"}, "text_2: required"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents"),
    ],
)
def test_a_bad_request_is_told_why(site, path, body, problem):
    reply = site.post(path, **body)
    assert reply.status_code == 400 and problem in reply.json()["error"]["message"], reply.text


def test_keys_open_their_own_models_and_tokens_count_against_a_limit(site):
    assert site.post("/v1/embeddings", "wrong", input="a").status_code == 401
    assert site.post("/v1/embeddings", "ranking", input="a", model="embedder").status_code == 404
    assert site.post("/score", "ranking", text_1="a", text_2="b").is_success
    assert site.post("/v1/embeddings", "limited", input="a " * 38).is_success
    assert site.post("/v1/embeddings", "limited", input="a " * 38).status_code == 429
    labels = {"tenant": "limited", "model_name": "embedder", "kind": "prompt"}
    assert site.front.metric("batonkv_tenant_tokens_total", **labels) == 40


def test_the_routes_are_described(site):
    paths = http.get(f"{site.front.url}/openapi.json", headers={"x-api-key": "operator"}).json()
    assert {"/v1/embeddings", "/v1/rerank", "/score", "/classify"} <= set(paths["paths"])


def test_a_request_outlives_the_node_that_had_its_texts(site, client):
    """Last, since the node stays dead."""
    doomed, survivor = site.embedders
    before = survivor.metric("batonkv_pooled_texts_total")
    doomed.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(client.embeddings.create, model="embedder", input=TEXTS * 100)
        eventually(lambda: survivor.metric("batonkv_pooled_texts_total") > before)
        assert not reply.done()
        doomed.kill()
        assert_near(vectors(reply.result()), plain_embeddings(site.embedder, TEXTS).repeat(100, 1))
    assert site.front.metric("batonkv_resumes_total", model_name="embedder") > 0
    assert survivor.metric("batonkv_pooled_texts_total") == before + 500
    assert survivor.metric("batonkv_pooling_steps_total") < 100
    survivor.process.terminate()
    assert survivor.process.wait() == 0
