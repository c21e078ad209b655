"""One stream from a hybrid or a latent model with made-up weights, against `generate`.

python -m batonkv.bench.one_stream [MODEL_TYPE]
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import torch
import transformers
import typer
from tokenizers import Tokenizer, decoders, models

from ..engine import LLM, SamplingParams

_LATENT = {"num_hidden_layers": 16, "intermediate_size": 2048, "first_k_dense_replace": 1}
_LATENT |= {"num_attention_heads": 12, "num_key_value_heads": 12, "q_lora_rank": 384}
_LATENT |= {"n_routed_experts": 32, "moe_intermediate_size": 256}
# The published models' heads and mixes of layers, with less width, depth and vocabulary.
_SHAPES: dict[str, dict[str, Any]] = {
    "qwen3_5_text": {
        "num_hidden_layers": 16,
        "intermediate_size": 2688,
        "linear_num_key_heads": 12,
        "linear_num_value_heads": 12,
        "num_attention_heads": 6,
    },
    "nemotron_h": {
        "hybrid_override_pattern": "M-M-M*-M-" * 4,
        "intermediate_size": 3072,
        "mamba_num_heads": 24,
        "n_groups": 4,
        "num_attention_heads": 6,
    },
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT | {"index_n_heads": 16, "index_topk": 64},
}
_COMMON = {"hidden_size": 768, "vocab_size": 32_000, "num_key_value_heads": 2}
Count = Annotated[int, typer.Option(min=1)]


def main(
    model_type: Annotated[str, typer.Argument(help=" or ".join(_SHAPES))] = "qwen3_5_text",
    prompt_tokens: Count = 128,
    output_tokens: Count = 64,
    rounds: Count = 3,
    threads: Count = 2,
    their_bfloat16: Annotated[
        bool, typer.Option(help="It takes minutes where torch has no fast product for it.")
    ] = True,
) -> None:
    """They take turns. Times are medians, and include the prompt."""
    if model_type not in _SHAPES:
        raise typer.BadParameter(f"the model type must be {' or '.join(_SHAPES)}")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | _SHAPES[model_type])
    with TemporaryDirectory() as folder:
        made = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        print(f"{model_type}, {made.num_parameters() / 1e6:.0f} million parameters")
        _save(made, Path(folder))
        room = prompt_tokens + output_tokens
        llm = LLM(
            folder, threads=threads, num_blocks=room // 8 + 8, max_model_len=room, max_num_seqs=1
        )
        wide = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        runs: dict[str, Callable[[list[int], int], None]] = {
            "batonkv, bfloat16": partial(_ours, llm),
            "transformers, bfloat16": partial(_theirs, made.eval(), threads),
            "transformers, float32": partial(_theirs, wide, threads),
        }
        if not their_bfloat16:
            del runs["transformers, bfloat16"]
        seconds: dict[str, list[float]] = {name: [] for name in runs}
        for tokens in [2] + [output_tokens] * rounds:  # the first is to warm up
            prompt = torch.randint(3, config.vocab_size, [prompt_tokens]).tolist()
            for name, run in runs.items():
                began = time.perf_counter()
                run(prompt, tokens)
                seconds[name].append(time.perf_counter() - began)
    times = {name: median(each[1:]) for name, each in seconds.items()}
    print("| Engine | Tokens a second | Times as long |\n|---|---|---|")
    for name, taken in times.items():
        print(
            f"| {name} | {output_tokens / taken:.1f} | {taken / times['batonkv, bfloat16']:.2f} |"
        )


def _save(model: Any, folder: Path) -> None:
    model.save_pretrained(folder)
    words = models.WordLevel({str(token): token for token in range(model.config.vocab_size)}, "0")
    tokenizer = Tokenizer(words)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.TokenizersBackend(tokenizer_object=tokenizer).save_pretrained(folder)


def _ours(llm: LLM, prompt: list[int], tokens: int) -> None:
    params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)


def _theirs(model: Any, threads: int, prompt: list[int], tokens: int) -> None:
    ours = torch.get_num_threads()  # an engine sets it for itself
    torch.set_num_threads(threads)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    with torch.inference_mode():
        model.generate(torch.tensor([prompt]), do_sample=False, **lengths)
    torch.set_num_threads(ours)


if __name__ == "__main__":
    typer.run(main)
