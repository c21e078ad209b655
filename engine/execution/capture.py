"""Capturing the model's forward, and making sure that the capture computes the same."""

import logging
import random

import torch

from ...common.errors import StartupError
from ...kernels.backend import Forward
from ...kernels.gpu.graphs import BucketedSteps
from ...kernels.selfcheck import compare
from ...models.model import Model
from ...scheduling.settings import SchedulerSettings
from ...scheduling.step import Chunk, Step
from .inputs import InputBuffers

log = logging.getLogger(__name__)


def checked_capture(
    model: Model, eager: Forward, inputs: InputBuffers, limits: SchedulerSettings
) -> Forward | None:
    """None if capturing fails or changes the result. It writes to the pool's first blocks."""
    # A padded batch may take another path through the matrix products, and every layer adds to the
    # difference in rounding. So only the same shapes are held close. Unrelated rows are 1.4 apart.
    tolerance, for_padding = (1e-3, 1e-3) if model.kv_dtype == torch.float32 else (0.1, 0.7)
    try:
        captured = model.backend.capture(eager, inputs.largest)
        if captured is not eager:
            for step in _trial_steps(limits, model.shape.vocab_size):
                replayed = captured(inputs.load(step)).clone()
                plain = eager(inputs.load(step))
                if isinstance(captured, BucketedSteps):
                    compare("a padded step", replayed, plain, for_padding)
                    plain = captured.unrecorded(inputs.load(step))
                compare("a replayed step", replayed, plain, tolerance)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if model.shard.size > 1:  # the other ranks may be in a collective, or pad their steps
            cause = str(error).partition("\n")[0]
            raise StartupError(
                f"capturing steps failed ({type(error).__name__}: {cause}); use --enforce-eager"
            ) from error
        log.error(
            "SELF-CHECK FAILED for captured steps, so each kernel is launched by itself. %s: %s",
            *(type(error).__name__, error),
        )
        return None
    return captured


def _trial_steps(limits: SchedulerSettings, vocab: int) -> list[Step]:
    """Three sequences, which need padding; the second step reads what the first has stored.

    In the last step, a prompt takes the place of one or two of them.
    """
    length = min(2, limits.context_tokens - 1)
    each = limits.blocks_for(length)
    count = min(3, limits.max_num_seqs, limits.max_num_batched_tokens, limits.num_blocks // each)
    tables = [list(range(i * each, (i + 1) * each)) for i in range(count)]
    rng = random.Random(0)
    decodes = [
        [Chunk(i, at, [rng.randrange(vocab)], table) for i, table in enumerate(tables)]
        for at in range(length)
    ]
    prompt = rng.choices(range(vocab), k=min(length, limits.max_num_batched_tokens))
    mixed = [Chunk(0, 0, prompt, tables[0]), *decodes[-1][len(prompt) :]]
    return [Step(chunks) for chunks in [*decodes, mixed]]
