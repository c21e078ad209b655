"""An engine with adapters on the GPU's paths: its products, in steps that are padded to a graph."""

import pytest

pytest.importorskip("peft", reason="it is what adapters are compared with")
pytest.importorskip("aiohttp", reason="the helpers start nodes")

from batonkv.checkpoint.adapter import Adapter
from batonkv.kernels import low_rank_choice
from batonkv.kernels.gpu.graphs import BucketedSteps
from batonkv.kernels.gpu.low_rank import GroupedProduct
from batonkv.kernels.reference import ReferenceBackend
from support.adapters import peft_reference, save_adapter
from support.batch_run import BatchRun
from support.devices import DEVICE, ON_GPU
from support.models import NEAR_TIE, ids, reference_logprobs
from support.nodes import scored_request, small_engine

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def assert_pefts_tokens(model, folder, kernels):
    adapter = Adapter.open(save_adapter(model, folder))
    small = {"max_num_seqs": 4, "max_num_batched_tokens": 7, "num_blocks": 8}
    engine = small_engine(model, {"name": adapter}, kernels=kernels, device=str(DEVICE), **small)
    assert (engine.kernels, engine.fell_back) == (kernels, False)
    prompt, digests = ids(2), [adapter.digest, "", adapter.digest]
    answers = BatchRun(engine)(*(scored_request(prompt, 2, adapter=each) for each in digests))
    for digest, tokens in zip(digests, answers, strict=True):
        reference = peft_reference(folder) if digest else reference_logprobs
        scores = reference(model, prompt, [token.id for token in tokens]).amax(-1)
        assert [t.logprobs.chosen for t in tokens] == pytest.approx(scores.tolist(), abs=NEAR_TIE)


# The interpreter takes half a minute.
@pytest.mark.parametrize(
    "kernels", [pytest.param("triton", marks=[pytest.mark.real] * (not ON_GPU))]
)
def test_the_triton_kernels_give_pefts_tokens(tiny_model, backend, tmp_path, kernels):
    assert_pefts_tokens(tiny_model, tmp_path, kernels)


@pytest.mark.skipif(ON_GPU, reason="the test above has real graphs")
@pytest.mark.parametrize("few_rows", [512, 0])
def test_padded_steps_give_pefts_tokens(tiny_model, tmp_path, monkeypatch, few_rows):
    def padded(backend, forward, largest):
        return BucketedSteps(forward, largest, record=lambda step: step)

    monkeypatch.setattr(ReferenceBackend, "capture", padded)
    monkeypatch.setattr(low_rank_choice, "_candidates", lambda *args: [GroupedProduct()])
    monkeypatch.setattr("batonkv.kernels.gpu.low_rank._FEW_ROWS", few_rows)
    assert_pefts_tokens(tiny_model, tmp_path, "reference")
