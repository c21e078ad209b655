import gzip
import json

import pytest

from batonkv.bench.simulator.profile import read_profile
from batonkv.bench.trace import Arrival, Chats, Trace, generate_trace, read_trace
from batonkv.common.errors import StartupError

LINES = [
    {"timestamp": 1000, "input_length": 1100, "output_length": 5, "hash_ids": [7, 8, 9]},
    {"timestamp": 3500, "input_length": 1024, "output_length": 0, "hash_ids": [7, 3]},
]
TEXT = "".join(json.dumps(line) + "\n" for line in LINES)
ARRIVALS = [Arrival(0.0, 1100, 5, [1, 2, 3]), Arrival(2.5, 1024, 1, [1, 4])]


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (path := tmp_path / "a file").write_bytes(
            data if isinstance(data, bytes) else data.encode()
        )
        return path

    return save


@pytest.mark.parametrize(
    "data",
    [
        TEXT,
        TEXT.strip(),
        "\ufeff\r\n" + TEXT.replace("\n", "\r\n \r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.encode("utf-16"),
        gzip.compress(TEXT.encode()),
        "\n".join(reversed(TEXT.split("\n"))),
        TEXT.replace("1100", "1100.0").replace("{", '{"user": "a\u2028b", '),
        TEXT.replace("[7, 8, 9]", '["7", "x", 18446744073709551615]'),
        TEXT.replace("[7, 8, 9]", "[7, 8]"),
    ],
    ids=range(10),
)
def test_a_trace_reads_the_same_however_it_was_saved(saved, data):
    trace = read_trace(saved(data))
    assert (trace.block_size, trace.arrivals) == (512, ARRIVALS)


def test_the_block_size_is_the_one_that_the_trace_fits(saved):
    path = saved(json.dumps(LINES[0] | {"input_length": 40}))
    assert read_trace(path).block_size == 16
    assert read_trace(path, block_size=15).block_size == 15


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("\n", "holds no requests"),
        (TEXT[:-9], "line 2"),
        (TEXT.replace("1024", "-1"), r"line 2: .*input_length"),
        (TEXT.replace('"hash_ids": [7, 3]', '"x": 1'), r"line 2: .*`hash_ids`"),
        (TEXT * 2 + TEXT.replace("1100", "9000"), r"line 5: 3 hash_ids .* --block-size"),
    ],
)
def test_a_bad_trace_is_refused_by_its_line(saved, text, problem):
    with pytest.raises(StartupError, match=problem):
        read_trace(saved(text))


def test_a_pooled_cache_finds_full_blocks_until_it_evicts_them():
    trace = Trace(
        "", 10, [Arrival(0, 25, 1, blocks) for blocks in ([1, 2, 3], [4, 5, 6], [1, 2, 3])]
    )
    assert [trace.pooled_reuse(tokens) * 75 for tokens in (20, 30, 40)] == [0, 10, 20]


def test_generated_chats_come_at_their_rate_and_extend_earlier_turns():
    trace = generate_trace(Chats(requests=2000, rate=2, prefix_tokens=0), block_size=512)
    assert len(trace.arrivals) / trace.arrivals[-1].at_s == pytest.approx(2, rel=0.15)
    assert trace.pooled_reuse(10**9) > 0.5


def test_a_profile_names_its_file_and_refuses_a_misspelt_field(saved):
    text = '\ufeff{"prefill_tokens_per_s": 9, "fetch_tokens_per_s": "8", "decode_step_s": 0.5}\r\n'
    profile = read_profile(saved(text))
    assert (profile.source, profile.fetch_tokens_per_s) == ("a file", 8)
    with pytest.raises(StartupError, match="unknown field `decode_step`"):
        read_profile(saved(text.replace("step_s", "step")))
