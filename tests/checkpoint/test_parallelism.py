"""A node's shape: its stages, and what each keeps of a page."""

from itertools import product

import pytest
from msgspec.structs import replace

from batonkv.checkpoint.cache_layout import cache_layout
from batonkv.checkpoint.config import ExpertsConfig, parse_config
from batonkv.checkpoint.parallelism import Parallelism
from batonkv.common.errors import StartupError
from support.latent import latent_sizes
from support.published import GEMMA3_27B

GEMMA = parse_config(GEMMA3_27B)
DEEPSEEK = latent_sizes("deepseek_v3")
SHARED_CHOICES = latent_sizes("glm_moe_dsa", num_hidden_layers=9, index_topk_pattern="FSSFSSFSS")


def lengths(config, **shape):
    (node := Parallelism(**shape)).check(config)
    stages = node.stages(config)
    assert [layer for stage in stages for layer in stage] == list(range(config.num_hidden_layers))
    return [len(stage) for stage in stages]


def test_the_last_stage_has_fewer_layers_by_what_the_head_costs():
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "head_dim": 64, "vocab_size": 49152}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    small = replace(GEMMA, num_hidden_layers=30, windows=(), **sizes, **heads)
    assert lengths(small, pipeline=2) == [19, 11]  # its head is worth eight layers
    assert lengths(DEEPSEEK, pipeline=2) == [31, 30]
    assert lengths(DEEPSEEK, pipeline=3, layers=(1, 50, 10)) == [1, 50, 10]


@pytest.mark.parametrize("stages", [1, 3, 7, 60, 61])
def test_no_stage_is_empty_or_much_longer_than_another(stages):
    counts = lengths(DEEPSEEK, pipeline=stages)
    assert len(counts) == stages and min(counts) > 0 and max(counts) <= 61 / stages + 2


def test_a_layer_stays_with_the_indexer_whose_choice_it_uses():
    assert lengths(SHARED_CHOICES, pipeline=3) == [3, 3, 3]
    assert lengths(SHARED_CHOICES, pipeline=2) in ([3, 6], [6, 3])


@pytest.mark.parametrize(
    ("config", "shape", "said"),
    [
        (GEMMA, {"data": 2}, "needs --enable-expert-parallel"),
        (GEMMA, {"tensor": 2, "machines": 3}, "--nnodes 3 cannot share 2 ranks"),
        (GEMMA, {"pipeline": 2, "layers": (62,)}, "for each of 2 stages"),
        (GEMMA, {"pipeline": 2, "layers": (62, 0)}, "a positive number"),
        (GEMMA, {"pipeline": 2, "layers": (30, 30)}, "add up to the model's 62"),
        (GEMMA, {"pipeline": 63}, "at most 62"),
        (GEMMA, {"tensor": 2, "experts": True}, "has no experts"),
        (
            replace(GEMMA, experts=ExpertsConfig(3, 1, 8, True, (0,))),
            {"tensor": 2, "data": 2, "experts": True},
            "3 experts are too few for 4 ranks",
        ),
        (SHARED_CHOICES, {"pipeline": 2, "layers": (4, 5)}, "can begin at 3, 6$"),
    ],
)
def test_a_shape_that_cannot_work_is_refused(config, shape, said):
    with pytest.raises(StartupError, match=said):
        Parallelism(**shape).check(config)


def test_a_stage_is_on_neighbouring_ranks():
    node = Parallelism(tensor=2, pipeline=3, data=2, experts=True, machines=3)
    places = list(product(range(3), range(2), range(2)))
    assert list(map(node.place, range(node.ranks))) == places
    assert [node.rank(*place) for place in places] == list(range(12))
    assert (node.of_replica(1), node.sampler(1)) == ([2, 3, 6, 7, 10, 11], 10)


def test_the_stages_share_out_a_page():
    whole = cache_layout(DEEPSEEK, 16, 2)
    stages = [whole.of_stage(own) for own in Parallelism(pipeline=4).stages(DEEPSEEK)]
    assert [each.page_bytes() for each in stages] == [len(s.own) * 576 * 16 * 2 for s in stages]
    assert sum(each.page_bytes() for each in stages) == whole.page_bytes()
