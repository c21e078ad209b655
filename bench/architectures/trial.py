"""Serving one checkpoint, and comparing its logprobs with transformers'."""

import random
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import transformers

from ...checkpoint.files import read_json
from ...common.errors import StartupError
from ...engine.llm import LLM
from ...engine.offline import SamplingParams
from .tiny import VOCAB

TOLERANCE = 1e-3
_PROMPT_TOKENS = 70, 3, 37
_SMALL: dict[str, Any] = {
    "max_model_len": 128,
    "num_blocks": 32,
    "max_num_batched_tokens": 32,
    "threads": 1,
}


class Outcome(NamedTuple):
    verdict: Literal["tuned", "general", "refused", "unbuilt", "WRONG"]
    detail: str


def refusal(error: StartupError) -> str:
    """Less the name of the class or the file, with which it begins."""
    return str(error).split(": ", 1)[-1]


def try_checkpoint(folder: Path, model_impl: str = "auto") -> Outcome:
    """Three prompts share steps and cross blocks. A fourth then starts from the first's blocks."""
    try:
        llm = LLM(folder, dtype="float32", device="cpu", model_impl=model_impl, **_SMALL)
    except StartupError as error:
        return Outcome("refused", refusal(error))
    rng = random.Random(0)
    prompts = [rng.choices(range(3, VOCAB), k=count) for count in _PROMPT_TOKENS]
    params = SamplingParams(max_tokens=12, temperature=1, seed=0, logprobs=20, ignore_eos=True)
    results = llm.generate(prompts, params, use_tqdm=False)
    # Past its last block boundary, which is where a recurrent state is saved.
    results += llm.generate([prompts[0][:66] + prompts[1]], params, use_tqdm=False)
    if not results[-1].num_cached_tokens:
        return Outcome("WRONG", "a shared prefix was not reused")

    (name,) = read_json(folder / "config.json")["architectures"]
    plain = getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    errors = []
    for result in results:
        prompt, (output,) = result.prompt_token_ids, result.outputs
        with torch.inference_mode():
            logits = plain(torch.tensor([prompt + output.token_ids]), use_cache=False).logits[0]
        rows = logits[len(prompt) - 1 : -1].log_softmax(-1)
        for row, scores in zip(rows, output.logprobs or [], strict=True):
            errors += [abs(row[token] - score.logprob) for token, score in scores.items()]
    worst = torch.stack(errors).max()
    if not worst <= TOLERANCE:
        return Outcome("WRONG", f"off by {worst:.1e}")
    return Outcome(llm.tier, f"{worst:.1e}")
