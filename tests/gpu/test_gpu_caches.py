"""Each kind of cache, in a whole engine with captured steps."""

from functools import partial

import pytest

from batonkv.checkpoint.reading import ConfigOptions
from support.device_engines import assert_follows, device_engine
from support.families import save_family
from support.hybrids import save_hybrid
from support.lineages import save_lineage

pytestmark = pytest.mark.real

MODELS = {
    "windows": partial(save_family, name="gemma3"),
    "sinks": partial(save_lineage, name="gpt_oss", swiglu_limit=7.0),  # 5.17 knows no other
    "shared layers": partial(save_lineage, name="gemma4_small"),
    "latents": partial(save_lineage, name="deepseek_v3"),
    "indexer": partial(save_lineage, name="glm_moe_dsa"),
    "delta rule": partial(save_hybrid, model_type="qwen3_5_moe_text"),
    "mamba": partial(save_hybrid, model_type="nemotron_h"),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", MODELS)
def test_it_gives_transformers_tokens(tmp_path, kind, dtype):
    model = MODELS[kind](tmp_path)
    assert_follows(device_engine(model, dtype), model, exactly=dtype == "float32")


@pytest.mark.parametrize("kind", ["windows", "latents", "delta rule"])
def test_in_fp8_it_stays_close(tmp_path, kind):
    model = MODELS[kind](tmp_path)
    assert_follows(device_engine(model, "bfloat16", kv_cache_dtype="fp8"), model, exactly=False)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_general_tier_does_too(tmp_path, dtype):
    model = MODELS["windows"](tmp_path)
    engine = device_engine(model, dtype, options=ConfigOptions("transformers"))
    assert engine.tier == "general"
    assert_follows(engine, model, exactly=dtype == "float32")
