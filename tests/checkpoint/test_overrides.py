"""Values that the flags put in place of a model's own."""

import pytest

from batonkv.checkpoint.opening import ModelSettings, open_model
from batonkv.checkpoint.reading import ConfigOptions
from batonkv.common.errors import StartupError
from batonkv.engine import LLM, SamplingParams
from batonkv.text.options import Options
from batonkv.text.request_builder import Extras, RequestBuilder
from batonkv.text.tokenizer import Tokenizer
from support.families import edited_copy


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    own = {"temperature": 0.5, "top_k": 7, "max_new_tokens": 2, "presence_penalty": 1.5}
    return edited_copy(
        tiny_model, tmp_path_factory.mktemp("own"), file="generation_config.json", **own
    )


def sampling_of(model, **settings):
    checkpoint = open_model(str(model), ModelSettings(**settings), "tokenizer")
    values = map(checkpoint.generation_config.get, ("temperature", "top_k"))
    return *values, checkpoint.max_output_tokens


def test_sampling_defaults_are_the_models_none_or_another_folders(model, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"top_k": 3, "max_new_tokens": 9}')
    assert sampling_of(model) == (0.5, 7, None)
    assert sampling_of(model, generation_config="vllm") == (None, None, None)
    assert sampling_of(model, generation_config=str(tmp_path)) == (None, 3, 9)
    assert sampling_of(model, override_generation_config={"top_k": 1}) == (0.5, 1, None)


@pytest.mark.parametrize("override", [{"num_beams": 2}, {"max_new_tokens": 0}])
def test_an_override_that_cannot_be_honoured_is_named(model, override):
    with pytest.raises(StartupError, match=next(iter(override))):
        sampling_of(model, override_generation_config=override)


def test_chosen_penalties_hold_unless_a_request_has_its_own(model):
    def penalties(overrides, **asked):
        settings = ModelSettings(override_generation_config=overrides)
        checkpoint = open_model(str(model), settings, "tokenizer")
        builder = RequestBuilder.of_model(checkpoint, Tokenizer.load(model))
        (job,) = builder.completions([[5]], Options(**asked), Extras())
        return job.request.sampling.presence_penalty, job.request.sampling.frequency_penalty

    chosen = {"presence_penalty": 0.5, "frequency_penalty": -1}
    assert penalties(None) == (0, 0)
    assert penalties(chosen) == (0.5, -1)
    assert penalties(chosen, presence_penalty=0) == (0, -1)
    assert penalties(chosen, use_beam_search=True) == (0, 0)


def test_max_new_tokens_limits_every_reply(model):
    llm = LLM(model, threads=1, num_blocks=16, override_generation_config={"max_new_tokens": 5})
    asked = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (3, 9, None)]
    results = llm.generate([[5]] * 3, asked, use_tqdm=False)
    assert [len(result.outputs[0].token_ids) for result in results] == [3, 5, 5]


def test_a_nested_config_is_overridden_key_by_key_and_any_other_value_whole():
    raw = {"text_config": {"a": 1, "b": 2}, "rope_scaling": {"a": 1, "b": 2}}
    options = ConfigOptions(hf_overrides={name: {"b": 3} for name in raw})
    assert options.overridden(raw) == {"text_config": {"a": 1, "b": 3}, "rope_scaling": {"b": 3}}
