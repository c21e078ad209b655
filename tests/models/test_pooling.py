"""Embedders, rerankers and classifiers in `LLM`, against transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from batonkv.checkpoint.opening import ModelSettings, open_model
from batonkv.common.errors import RequestError, StartupError
from batonkv.engine import LLM, PoolingParams
from support.pooling import (
    DECODER,
    TEXTS,
    assert_near,
    plain_embeddings,
    plain_logits,
    plain_outputs,
    save_classifier,
    save_modules,
    save_pooling_model,
)

QUIET = {"use_tqdm": False}
RAW = QUIET | {"pooling_params": PoolingParams(use_activation=False)}
FAMILIES = {  # with the tier that runs each
    "bert": ("tuned", {}),
    "roberta": ("tuned", {"type_vocab_size": 1}),
    "xlm-roberta": ("tuned", {"type_vocab_size": 1}),
    "camembert": ("tuned", {}),
    "distilbert": ("tuned", {"hidden_dim": 80}),
    "electra": ("tuned", {"embedding_size": 48}),
    "llama": ("tuned", DECODER),
    "qwen3": ("tuned", DECODER),
    "gemma3_text": ("tuned", DECODER | {"sliding_window": 8}),
    "mpnet": ("general", {}),
    "deberta-v2": ("general", {"pooler_hidden_size": 48}),
    "modernbert": ("general", {"cls_token_id": 0, "sep_token_id": 2, "local_attention": 8}),
    "gemma2": ("general", DECODER),
}


def load(folder, **settings):
    return LLM(folder, **{"dtype": "float32", "threads": 1} | settings)


def embed(llm, texts, **options):
    return [each.outputs.embedding for each in llm.embed(texts, **QUIET | options)]


def classify(llm, texts, **options):
    return [each.outputs.probs for each in llm.classify(texts, **QUIET | options)]


def score(llm, *texts, **options):
    return [each.outputs.score for each in llm.score(*texts, **QUIET | options)]


@pytest.fixture
def bert(tmp_path):
    return save_pooling_model(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_embeds_as_transformers_does(family, tmp_path):
    tier, settings = FAMILIES[family]
    llm = load(save_pooling_model(tmp_path, family, **settings), max_num_batched_tokens=40)
    decodes = "num_key_value_heads" in settings
    rows = [each[-1] if decodes else each.mean(0) for each in plain_outputs(tmp_path, TEXTS)]
    assert llm.tier == tier
    assert_near(embed(llm, TEXTS, **RAW), torch.stack(rows))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_classifies_as_transformers_does(family, tmp_path):
    tier, settings = FAMILIES[family]
    llm = load(save_classifier(tmp_path, family, **settings))
    texts = [*TEXTS, "ends in padding<|im_start|>"]
    expected = plain_logits(tmp_path, texts)
    assert llm.tier == tier
    assert_near(classify(llm, texts, **RAW), expected)
    assert_near(classify(llm, texts), expected.softmax(1))
    labels = [each.outputs.label for each in llm.classify(texts, **QUIET)]
    assert labels == [("no", "maybe", "yes")[best] for best in expected.argmax(1)]


@pytest.mark.parametrize("settings", [{"kernels": "reference"}, {"model_impl": "transformers"}, {}])
def test_pairs_are_typed_and_cut_as_the_tokenizer_does(settings, tmp_path):
    llm = load(save_classifier(tmp_path, labels=["fit"]), **settings)
    pairs = [(query, document) for query in TEXTS for document in TEXTS]
    queries, documents = zip(*pairs, strict=True)
    assert_near(score(llm, queries, documents), plain_logits(tmp_path, pairs).sigmoid()[:, 0])
    for limit in 20, 21:
        expected = plain_logits(tmp_path, pairs, truncation=True, max_length=limit)[:, 0]
        assert_near(score(llm, queries, documents, truncate_prompt_tokens=limit, **RAW), expected)


def test_a_generating_model_embeds_when_asked_to(tiny_model, llm):
    with pytest.raises(RequestError, match="cannot embed, only generate"):
        llm.embed("a")
    embedder = load(tiny_model, runner="pooling")
    last = torch.stack([each[-1] for each in plain_outputs(tiny_model, TEXTS)])
    assert_near(embed(embedder, TEXTS), torch.nn.functional.normalize(last))
    for call in embedder.generate, embedder.classify:
        with pytest.raises(RequestError, match="only embed"):
            call("a")


def test_every_pooling_mode_is_joined_and_a_prompt_can_be_left_out(bert):
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    usage = {"prompts": {"query": "find ", "other": "x "}, "default_prompt_name": "query"}
    pooling = "Pooling", {"pooling_mode": modes, "include_prompt": False}
    llm = load(save_modules(bert, pooling, config_sentence_transformers=usage))

    def joined(states, skipped):
        kept, weights = states[skipped:], torch.arange(skipped, len(states)) + 1.0
        means = kept.mean(0), kept.sum(0) / len(kept) ** 0.5, weights @ kept / weights.sum()
        return torch.cat([kept[0], kept.amax(0), *means, kept[-1]])

    for prompt, skipped, name in ("find ", 5, None), ("x ", 2, "other"):
        states = plain_outputs(bert, [prompt + text for text in TEXTS])
        expected = torch.stack([joined(each, skipped) for each in states])
        assert_near(embed(llm, TEXTS, pooling_params=PoolingParams(prompt_name=name)), expected)


def test_dense_modules_length_and_case_follow_the_files(bert):
    dense = {"in_features": 48, "out_features": 10, "activation_function": "torch.nn.Tanh"}
    modules = ("Pooling", {"pooling_mode_cls_token": True}), ("Dense", dense), ("Normalize", {})
    save_modules(bert, *modules, sentence_bert_config={"max_seq_length": 12, "do_lower_case": True})
    weights = {"linear.weight": torch.randn(10, 48) / 7, "linear.bias": torch.randn(10)}
    save_file(weights, bert / "2_Dense" / "model.safetensors")
    states = plain_outputs(bert, TEXTS[:3], truncation=True, max_length=12)
    for path in bert.rglob("*.json"):  # as an editor on Windows leaves them
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes() + b"\r\n\r\n")
    llm, shouted = load(bert), [text.upper() for text in TEXTS[:3]]
    dense = torch.nn.functional.linear(
        torch.stack([s[0] for s in states]), *weights.values()
    ).tanh()
    for dimensions in None, 4:
        params = PoolingParams(truncate_prompt_tokens=-1, dimensions=dimensions)
        expected = torch.nn.functional.normalize(dense[:, :dimensions])
        assert_near(embed(llm, shouted, pooling_params=params), expected)
    with pytest.raises(RequestError, match=r"prompt\[1\] has 18 tokens, but the model reads 12"):
        llm.embed(shouted)


def test_an_embedder_scores_by_the_cosine_and_takes_token_ids(bert):
    llm, units = load(bert), plain_embeddings(bert, TEXTS)
    assert_near(score(llm, TEXTS[0], TEXTS), units @ units[0])
    assert_near(embed(llm, [0, 4, 2]), units[:1])
    assert llm.embed([], **QUIET) == []


def test_a_trunk_is_found_beside_a_training_head_and_under_old_names(tmp_path):
    expected = plain_embeddings(save_pooling_model(tmp_path, auto="AutoModelForMaskedLM"), TEXTS)
    tensors = load_file(path := tmp_path / "model.safetensors")
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in tensors.items()
    }
    save_file(old, path)
    assert_near(embed(load(tmp_path), TEXTS), expected)


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"quantization": "int8"}])
def test_narrow_weights_give_nearly_the_same_vectors(settings, tmp_path):
    folder = save_pooling_model(
        tmp_path, hidden_size=128, intermediate_size=128, initializer_range=0.05
    )
    cosines = torch.tensor(embed(load(folder, **settings), TEXTS)) * plain_embeddings(folder, TEXTS)
    assert cosines.sum(1).min() > 0.999


def test_the_longest_text_is_that_of_the_positions_left_after_padding(tmp_path):
    llm = load(save_pooling_model(tmp_path, "roberta"))
    assert_near(embed(llm, "a" + " a" * 125), plain_embeddings(tmp_path, ["a" + " a" * 125]))
    with pytest.raises(RequestError, match="has 129 tokens"):
        llm.embed("a" + " a" * 126)


@pytest.mark.parametrize(
    ("modules", "settings", "problem"),
    [
        ([("LSTM", {})], {}, "lists Transformer LSTM"),
        ([("Pooling", {"pooling_mode": "median"})], {}, "1_Pooling/config.json.*median"),
        ([("Pooling", {}), ("Dense", {"activation_function": "os.abort"})], {}, "os.abort is not"),
        ([("Pooling", {})], {"pooler_config": {"pooling_type": "ALL"}}, "--pooler-config.*ALL"),
        ([("Pooling", {})], {"convert": "classify"}, "needs a class"),
        ([("Pooling", {})], {"convert": "embed", "runner": "generate"}, "cannot go with"),
    ],
)
def test_what_would_give_other_vectors_is_refused_by_name(tmp_path, modules, settings, problem):
    config = {"architectures": ["BertModel"], "model_type": "bert"}
    save_modules(tmp_path, *modules, config=config)
    with pytest.raises(StartupError, match=problem):
        open_model(str(tmp_path), ModelSettings(**settings), "config")


def test_a_module_cannot_lie_outside_the_models_folder(bert):
    modules = json.loads((save_modules(bert, ("Pooling", {})) / "modules.json").read_text())
    modules[1]["path"] = "../elsewhere"
    (bert / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(StartupError, match=r"modules.json.*path"):
        open_model(str(bert), ModelSettings(), "config")
