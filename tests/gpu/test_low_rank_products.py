"""Adapters on the GPU's paths. Without one, torch's same operations run on the CPU."""

import pytest
import torch

from batonkv.checkpoint.adapter import Adapter
from batonkv.kernels.gpu import low_rank
from batonkv.kernels.gpu.low_rank import GroupedProduct, MaskedProduct
from batonkv.kernels.low_rank import Bank
from batonkv.kernels.low_rank_choice import check_product
from support.adapters import peft_reference, save_adapter
from support.batch_run import BatchRun
from support.devices import DEVICE, ON_GPU
from support.models import NEAR_TIE, ids, reference_logprobs
from support.nodes import scored_request, small_engine


@pytest.fixture(params=[MaskedProduct, GroupedProduct])
def product(request):
    if (
        ON_GPU
        and request.param is GroupedProduct
        and not request.param.serves(DEVICE, torch.bfloat16)
    ):
        pytest.skip("this GPU has no grouped product")
    return request.param()


@pytest.mark.parametrize("few_ranks", [512, 0])
@pytest.mark.parametrize("inputs", [64, 67])
def test_products_match_the_reference(backend, product, inputs, few_ranks, monkeypatch):
    monkeypatch.setattr(low_rank, "_FEW_RANKS", few_ranks)
    for dtype in torch.bfloat16, *[torch.float32, torch.float16] * (type(product) is MaskedProduct):
        check_product(product, backend, dtype, inputs)


def test_a_row_that_is_not_finite_spoils_no_other(product):
    shape = 2, 8, 8, [8]
    bank = Bank.over(torch.ones(Bank.size(*shape), dtype=torch.bfloat16, device=DEVICE), *shape)
    bank.shrink[0, 1] = 1e38  # every row overflows in this slot
    slot_of_row = torch.arange(600, dtype=torch.int32, device=DEVICE) % 3 - 1
    x = bank.shrink.new_ones(600, 8)
    out = product.add(torch.zeros_like(x), x, bank, product.group(slot_of_row, 2))
    assert out[:, 0].tolist() == [0, 64, torch.inf] * 200


@pytest.mark.real  # half a minute in the interpreter
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_padded_steps_with_adapters_give_pefts_tokens(tiny_model, backend, tmp_path):
    adapter = Adapter.open(save_adapter(tiny_model, tmp_path))
    small = {"max_num_seqs": 4, "max_num_batched_tokens": 6, "num_blocks": 8}
    engine = small_engine(tiny_model, {"": adapter}, kernels="triton", device=str(DEVICE), **small)
    assert (engine.kernels, engine.fell_back) == ("triton", False)
    prompt, digests = ids(2), [adapter.digest, "", adapter.digest]
    answers = BatchRun(engine)(*(scored_request(prompt, 2, adapter=each) for each in digests))
    for digest, tokens in zip(digests, answers, strict=True):
        reference = peft_reference(tmp_path) if digest else reference_logprobs
        scores = reference(tiny_model, prompt, [token.id for token in tokens]).amax(-1)
        assert [t.logprobs.chosen for t in tokens] == pytest.approx(scores.tolist(), abs=NEAR_TIE)
