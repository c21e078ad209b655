"""Each kind of drafter, in a whole engine with captured steps."""

import pytest

from support.device_engines import assert_follows, device_engine
from support.drafters import save_eagle3, save_with_mtp
from support.models import save_tiny_model

pytestmark = pytest.mark.real


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["ngram", "itself", "eagle3", "deepseek_v3", "qwen3_5_text"])
def test_drafts_are_made_and_change_no_token(tmp_path, kind, dtype):
    if kind in ("ngram", "itself"):
        echoes = {"tie_word_embeddings": True, "initializer_range": 0.02}  # so that n-grams recur
        model = save_tiny_model(tmp_path, **echoes if kind == "ngram" else {})
        config = {"method": "ngram"} if kind == "ngram" else {"model": str(model)}
    else:
        head = (
            save_eagle3(tmp_path, "authors") if kind == "eagle3" else save_with_mtp(tmp_path, kind)
        )
        model, config = head.model, head.config
    engine = device_engine(model, dtype, speculative_config=config, max_num_seqs=24)
    run = assert_follows(engine, model, exactly=dtype == "float32")
    drafter = run.scheduler.drafter
    assert drafter.drafted > 0 and (kind != "itself" or drafter.accepted > drafter.drafted / 2)
