"""The length of drafts, on a machine whose costs are made up but unknown to the scheduler."""

from random import Random
from statistics import mean

import pytest

from batonkv.scheduling.draft_gain import DraftGain
from batonkv.scheduling.sequence import Sequence

MOST, ROOM = 8, 24


class Machine:
    def __init__(self, streams=1):
        self.gain, self.random = DraftGain(ROOM), Random(0)
        self.streams = [Sequence([0], 1, b"", max_len=10**6) for _ in range(streams)]

    def run(self, chances, row_s, pass_s, steps=1500):
        """The speed-up, and each stream's mean length. A step takes 1, give or take a tenth."""
        count, made, spent, history = len(self.streams), 0, 0.0, []
        for _ in range(steps):
            lengths = self.gain.lengths(dict.fromkeys(self.streams, MOST), count, ROOM - count)
            tokens, depth = count + sum(lengths.values()), max(lengths.values(), default=0)
            assert tokens <= ROOM
            seconds = (1 + row_s * tokens) * self.random.uniform(0.9, 1.1)
            self.gain.record_step(count, tokens, seconds)
            if depth:
                self.gain.record_pass(pass_s)
            for stream, chance in zip(self.streams, chances, strict=True):
                for _ in range(lengths.get(stream, 0)):
                    self.gain.judge(stream, right := self.random.random() < chance)
                    if not right:
                        break
                    made += 1
            made, spent = made + count, spent + seconds + depth * pass_s
            history.append([lengths.get(stream, 0) for stream in self.streams])
        return made / spent * (1 + row_s * count) / count, [*map(mean, zip(*history, strict=True))]


def best_speed_up(chance, row_s, pass_s):
    def speed_up(length):
        seconds = 1 + row_s * (1 + length) + pass_s * length
        return sum(chance**depth for depth in range(length + 1)) / seconds * (1 + row_s)

    return max(map(speed_up, range(MOST + 1)))


@pytest.mark.parametrize("chance", [0.0, 0.3, 0.6, 0.9])
@pytest.mark.parametrize(("row_s", "pass_s"), [(0.0, 0.02), (0.1, 0.1), (0.02, 0.7), (2.0, 0.05)])
def test_it_comes_close_to_the_best_fixed_length(chance, row_s, pass_s):
    speed_up, _ = Machine().run([chance], row_s, pass_s)
    assert speed_up > 0.93 * best_speed_up(chance, row_s, pass_s)


def test_each_stream_gets_its_own_length():
    _, (hopeless, middling, sure) = Machine(3).run([0.0, 0.5, 0.95], 0.05, 0.03)
    assert hopeless < 0.3 and 1 < middling < 4 and sure > 6


def test_drafts_end_when_rows_are_dear_and_return_when_they_pay_again():
    machine = Machine(8)
    speed_up, lengths = machine.run([0.6] * 8, row_s=1.0, pass_s=0.5)
    assert speed_up > 0.97 and mean(lengths) < 0.3
    assert machine.run([0.6] * 8, row_s=0.01, pass_s=0.05)[0] > 1.25


def test_a_long_prompt_is_not_read_for_a_short_reply():
    gain, prompt = DraftGain(ROOM), [0] * 4000
    assert not gain.repays(Sequence(prompt, 4000, b"", max_len=4010), 4000, streams=1)
    assert gain.repays(Sequence(prompt, 4000, b"", max_len=4200), 4000, streams=1)
