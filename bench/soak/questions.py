"""The requests of a soak, and whether a reply is the one that an undisturbed fleet gave."""

import json
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from random import Random
from typing import Any

import httpx
import torch

from ...engine.sampling.sampler import noise_key
from ...kernels.sampling import gumbel_noise
from ...protocol.generation import Sampling
from ...scheduling.step import SampleRequest

NEAR_TIE = 1e-3


class FailedRequestError(Exception):
    pass


async def events_of(reply: httpx.Response) -> AsyncIterator[dict[str, Any]]:
    if reply.is_error:
        raise FailedRequestError((await reply.aread()).decode())
    async for line in reply.aiter_lines():
        if line.startswith("data: {"):
            yield json.loads(line.removeprefix("data: "))


@dataclass
class Question:
    prompt: list[int]
    max_tokens: int
    temperature: float
    seed: int
    n: int
    priority: int
    expected: list[list[int]] = field(default_factory=list)

    @classmethod
    def make(cls, random: Random, vocab_size: int, longest_output: int) -> "Question":
        system = Random(random.randrange(3)).choices(range(vocab_size), k=64)
        return cls(
            prompt=system + random.choices(range(vocab_size), k=random.randint(1, 120)),
            max_tokens=random.randint(1, longest_output),
            temperature=random.choice([0, 1]),
            seed=random.randrange(2**32),
            n=random.choice([1, 1, 1, 3]),
            priority=random.choice([0, 0, -1]),
        )

    async def ask(self, http: httpx.AsyncClient, url: str, cache_salt: str) -> list[list[int]]:
        body: dict[str, Any] = {
            name: value for name, value in vars(self).items() if name != "expected"
        }
        body |= {"stream": True, "ignore_eos": True, "return_token_ids": True}
        outputs: list[list[int]] = [[] for _ in range(self.n)]
        body["cache_salt"] = cache_salt
        async with http.stream("POST", f"{url}/v1/completions", json=body) as reply:
            async for event in events_of(reply):
                if "error" in event:
                    raise FailedRequestError(json.dumps(event))
                for choice in event["choices"]:
                    outputs[choice["index"]] += choice.get("token_ids") or []
        if any(len(output) != self.max_tokens for output in outputs):
            raise FailedRequestError(f"{list(map(len, outputs))} of {self.max_tokens} tokens came")
        return outputs

    async def differs_at_a_near_tie(
        self, http: httpx.AsyncClient, url: str, choice: int, output: list[int]
    ) -> bool:
        """Whether, at their first difference, both tokens scored alike, noise included."""
        expected = self.expected[choice]
        position = next(i for i, token in enumerate(output) if token != expected[i])
        key = noise_key(SampleRequest(Sampling(max_tokens=1, seed=self.seed), choice, position))
        scores = []
        for token in output[position], expected[position]:
            prompt = [*self.prompt, *expected[:position], token]
            body = {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 0}
            [scored] = (await http.post(f"{url}/v1/completions", json=body)).json()["choices"]
            noise = float(gumbel_noise(torch.tensor([key]), token + 1)[0, token])
            scores.append(scored["logprobs"]["token_logprobs"][-1] + noise * self.temperature)
        return bool(abs(scores[0] - scores[1]) <= NEAR_TIE)
