"""Each format of checkpoint, in a whole engine in bfloat16, against its dequantised twin."""

import pytest

from support.device_engines import assert_follows, device_engine
from support.stored_formats import CASES, save_plain

pytestmark = pytest.mark.real


@pytest.mark.parametrize("case", CASES)
def test_it_stays_close_to_transformers(tmp_path, case):
    kind, write = CASES[case]
    stored, twin = write(save_plain(tmp_path / "plain", kind), tmp_path)
    assert_follows(device_engine(stored, "bfloat16"), twin, exactly=False)
