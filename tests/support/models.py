"""The models that tests serve, and what transformers says they should produce."""

import functools
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForPreTraining,
    TokenizersBackend,
)

from batonkv.engine.sampling.sampler import noise_key
from batonkv.kernels.sampling import gumbel_noise
from batonkv.protocol.generation import Sampling
from batonkv.scheduling.step import SampleRequest

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_VOCAB = 259
TINY_EOS = 2
NEAR_TIE = 1e-3
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _auto_class(model_type):
    """transformers does not list Mistral 4 among its causal models."""
    return AutoModelForPreTraining if model_type == "mistral4" else AutoModelForCausalLM


def save_tiny_model(folder: Path, family="llama", *, seed=0, max_shard_size="1GB", **overrides):
    """A random two-layer model whose tokenizer has one token for each byte."""
    settings = {
        "vocab_size": TINY_VOCAB,
        "hidden_size": 64,
        "intermediate_size": 112,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "initializer_range": 0.2,  # large enough for the context to decide the next token
        "bos_token_id": 1,
        "eos_token_id": TINY_EOS,
    }
    torch.manual_seed(seed)
    model = _auto_class(family).from_config(AutoConfig.for_model(family, **settings | overrides))
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:  # these start as constants, which would hide a mix-up
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    save_byte_tokenizer(folder)
    return folder


def save_byte_tokenizer(folder: Path) -> None:
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    pieces = specials + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    TokenizersBackend(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def ids(count: int, seed=0) -> list[int]:
    """A prompt of ordinary tokens. With one seed, a shorter prompt is a prefix of a longer one."""
    return random.Random(seed).choices(range(3, TINY_VOCAB), k=count)


@functools.cache
def reference_model(model):
    kind = _auto_class(AutoConfig.from_pretrained(model).model_type)
    return kind.from_pretrained(model, dtype=torch.float32).eval()


@torch.inference_mode()
def reference_logprobs(model, prompt, output):
    """[len(output), vocab]: transformers' distribution before each token of `output`."""
    tokens = torch.tensor([[*prompt, *output[:-1]]])
    return reference_model(model)(tokens, logits_to_keep=len(output)).logits[0].log_softmax(-1)


def assert_greedy(model, prompt, output):
    """Each token of `output` is transformers' best after those before it, or a near-tie."""
    assert output
    scores = reference_logprobs(model, prompt, output)
    behind = scores.amax(-1) - scores[range(len(output)), output]
    assert behind.max() <= NEAR_TIE, f"got {output}, best are {scores.argmax(-1).tolist()}"


def assert_sampled(model, prompt, output, seed, choice=0):
    """As `assert_greedy`, at temperature 1: the best score includes the seed's noise."""
    assert output
    sampling = Sampling(max_tokens=len(output), seed=seed)
    keys = torch.tensor([noise_key(SampleRequest(sampling, choice, i)) for i in range(len(output))])
    scores = reference_logprobs(model, prompt, output)
    scores = scores + gumbel_noise(keys, scores.shape[-1])
    assert (scores.amax(-1) - scores[range(len(output)), output]).max() <= NEAR_TIE
