"""A node of today names a released model as that release did, and fills its blocks alike."""

import pytest

from support.release.models import observe
from support.release.records import RELEASES, read

CASES = [(release, case) for release in RELEASES for case in read(release, "models")]
KV_TOLERANCE = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.1}


@pytest.mark.parametrize(("release", "case"), CASES)
def test_a_released_model_keeps_its_fingerprint_and_its_blocks(release, case, tmp_path):
    then, now = read(release, "models")[case], observe(tmp_path, case)
    tolerance = KV_TOLERANCE[then["fingerprint"]["dtype"]]
    assert now == then | {"kv": pytest.approx(then["kv"], abs=tolerance)}
