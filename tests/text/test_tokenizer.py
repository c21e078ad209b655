import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.checkpoint.files import find_model
from batonkv.common.errors import RequestError, StartupError
from batonkv.protocol.generation import Token
from batonkv.text.chat import Chat, Function, Message
from batonkv.text.options import Options
from batonkv.text.reader import ChoiceReader
from batonkv.text.request_builder import Extras, RequestBuilder
from batonkv.text.tokenizer import Tokenizer
from support.models import CHAT_TEMPLATE, REAL_MODEL
from support.templates import TOOL_TEMPLATES, save_sentencepiece_tokenizer

HELLO = Chat(messages=[Message("user", "a b")])


@pytest.fixture(scope="module")
def sentencepiece_model(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")
    config = json.loads((tiny_model / "config.json").read_text()) | {"vocab_size": 300}
    (folder / "config.json").write_text(json.dumps(config))
    return save_sentencepiece_tokenizer(folder)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def both(request, sentencepiece_model):
    real = request.param == "byte-level"
    folder = find_model(REAL_MODEL, weights=False) if real else sentencepiece_model
    return Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def prompter_of(folder):
    return RequestBuilder.of_model(Checkpoint.open(folder), Tokenizer.load(folder))


def sampling_of(folder, **options):
    (job,) = prompter_of(folder).completions(["a"], Options(**options), Extras())
    return job.request.sampling


@given(st.text() | st.text(" ab\n界🦉"), st.booleans())
def test_text_is_encoded_and_decoded_as_by_transformers(both, text, skip):
    ours, theirs = both
    tokens = ours.encode(text)
    assert tokens == theirs.encode(text)
    assert ours.decode(tokens, skip) == theirs.decode(tokens, skip_special_tokens=skip)


def test_every_token_and_broken_utf8_decode_as_by_transformers():
    folder = find_model(REAL_MODEL, weights=False)
    tokens = list(range(49152))
    expected = AutoTokenizer.from_pretrained(folder).backend_tokenizer.decode(tokens, False)
    assert Tokenizer.load(folder).decode(tokens) == expected


@pytest.mark.parametrize(("prompt", "text"), [("b", " ab 界🦉"), ("", "ab 界🦉")])
def test_a_completion_keeps_the_space_that_follows_its_prompt(sentencepiece_model, prompt, text):
    builder = prompter_of(sentencepiece_model)
    (job,) = builder.completions([prompt], Options(), Extras())
    reader = ChoiceReader(job.reading, 0)
    output = builder.tokenizer.encode("ab 界🦉", add_special_tokens=False)
    assert "".join(reader.read(Token(0, *each)).text for each in enumerate(output)) == text


def test_a_chat_gets_one_bos_when_template_and_tokenizer_both_add_it(sentencepiece_model):
    prompt = prompter_of(sentencepiece_model).chat(HELLO, Options(), Extras()).request.prompt
    theirs = AutoTokenizer.from_pretrained(sentencepiece_model)
    assert (
        prompt
        == theirs.apply_chat_template(
            [{"role": "user", "content": "a b"}], add_generation_prompt=True
        )["input_ids"]
    )
    assert prompt.count(theirs.bos_token_id) == 1


def test_truncation_and_padding_saved_in_the_tokenizer_are_ignored(folder):
    edit_json(
        folder / "tokenizer.json",
        truncation={"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0},
        padding={
            "strategy": {"Fixed": 8},
            "direction": "Right",
            "pad_to_multiple_of": None,
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "<|endoftext|>",
        },
    )
    tokenizer = Tokenizer.load(folder)
    assert [len(tokenizer.encode("x" * length)) for length in (3, 40)] == [3, 40]


def test_the_template_may_be_in_either_file_or_in_the_flag(folder, tmp_path):
    def rendered(flag=None):
        return Tokenizer.load(folder, flag).template.render(HELLO)

    expected = "<|im_start|>user\na b<|im_end|>\n<|im_start|>assistant\n"
    assert rendered() == expected
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(RequestError, match="--chat-template"):
        rendered()
    assert rendered(CHAT_TEMPLATE) == expected
    from_windows = tmp_path / "my template.jinja"
    from_windows.write_text(CHAT_TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    assert rendered(str(from_windows)) == expected
    edit_json(folder / "tokenizer_config.json", chat_template=CHAT_TEMPLATE)
    assert rendered() == expected


@pytest.mark.parametrize("flag", ["missing.jinja", "{% for %}", "{{ a | }}", "", "x" * 5000, "."])
def test_a_bad_template_flag_stops_start_up_with_one_line(tiny_model, flag):
    with pytest.raises(StartupError, match=r"^--chat-template[^\n]*$"):
        Tokenizer.load(tiny_model, flag)


def test_a_damaged_or_missing_tokenizer_stops_start_up(folder):
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(StartupError, match="cannot load the tokenizer"):
        Tokenizer.load(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match=r"no tokenizer\.json"):
        Tokenizer.load(folder)


@pytest.mark.parametrize(
    "template", ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}"]
)
def test_templates_run_in_a_sandbox(tiny_model, template):
    with pytest.raises(RequestError, match="unsafe"):
        Tokenizer.load(tiny_model, template).template.render(HELLO)


def test_a_template_that_drops_tools_from_some_conversations_has_them_described(tiny_model):
    source = "{% if messages | length == 1 %}{{ tools }}{% endif %}" + CHAT_TEMPLATE
    chat = Chat(messages=HELLO.messages * 2, tools=[Function("lookup")])
    assert '"name": "lookup"' in Tokenizer.load(tiny_model, source).template.render(chat)


def test_the_flag_overrides_the_call_format_of_the_template(tiny_model):
    def opener(flag):
        tokenizer = Tokenizer.load(tiny_model, TOOL_TEMPLATES["hermes"], flag)
        return tokenizer.formats.calls.opener

    assert (opener(None), opener("mistral")) == ("<tool_call>", "[TOOL_CALLS]")
    with pytest.raises(StartupError, match="hermes"):
        opener("other")


def test_every_end_of_sequence_id_stops(folder):
    edit_json(folder / "config.json", eos_token_id=7)
    edit_json(folder / "generation_config.json", eos_token_id=[8, 9])
    assert sampling_of(folder, stop_token_ids=[5]).stop_token_ids == {2, 5, 7, 8, 9}
    assert sampling_of(folder, stop_token_ids=[5], ignore_eos=True).stop_token_ids == {5}


def test_the_models_sampling_defaults_are_applied_and_logged(folder, caplog):
    edit_json(folder / "generation_config.json", temperature=0.6, top_p=0.9, top_k=None)
    with caplog.at_level("INFO"):
        sampling = sampling_of(folder, top_p=0.5)
    assert (sampling.temperature, sampling.top_p) == (0.6, 0.5)
    assert "'temperature': 0.6" in caplog.text
    edit_json(folder / "generation_config.json", top_p=7)
    with pytest.raises(StartupError, match="top_p"):
        sampling_of(folder)
    (folder / "generation_config.json").unlink()
    assert sampling_of(folder).temperature == 1


def test_the_tokenizer_loads_quietly_without_torch(tiny_model):
    program = (
        "import pathlib, sys; sys.modules['torch'] = None\n"
        "import batonkv.router.app\n"
        "from batonkv.text.tokenizer import Tokenizer\n"
        "print(len(Tokenizer.load(pathlib.Path(sys.argv[1])).encode('abc')))"
    )
    done = subprocess.run([sys.executable, "-c", program, tiny_model], capture_output=True)
    assert (done.stdout, done.stderr) == (b"3\n", b"")
