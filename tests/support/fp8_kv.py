"""transformers with an FP8 cache."""

import torch
from transformers import DynamicCache

from .models import reference_logprobs, reference_model


class RoundingCache(DynamicCache):
    def __init__(self, scales):
        super().__init__()
        self._scales = scales

    def update(self, keys, values, layer, *args, **kwargs):
        scales = self._scales[layer] if self._scales else (1, 1)
        return [
            (each / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for each, scale in zip((keys, values), scales, strict=True)
        ]


@torch.inference_mode()
def assert_rounded_alike(model, prompt, output, logprobs, scales=None):
    """`logprobs` has {token: logprob} before each of `output`, and `scales` each layer's two.

    They usually match to 1e-5, but a value next to a tie may round the other way on another
    processor. Any other rounding would be about as far off as none at all.
    """
    tokens = torch.tensor([[*prompt, *output[:-1]]])
    logits = reference_model(model)(tokens, past_key_values=RoundingCache(scales)).logits
    rounded, exact = (
        logits[0, -len(output) :].log_softmax(-1),
        reference_logprobs(model, prompt, output),
    )
    places = [(row, token) for row, scores in enumerate(logprobs) for token in scores]
    ours = torch.tensor([score for scores in logprobs for score in scores.values()])
    rounded, exact = (each[tuple(zip(*places, strict=True))] for each in (rounded, exact))
    assert (ours - rounded).abs().mean() < 0.3 * (exact - rounded).abs().mean()
