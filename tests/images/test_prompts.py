"""Images through the models' own chat templates, with the tiny models' names for their tokens."""

import functools
import json
import re
from hashlib import sha256

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers.processors import TemplateProcessing

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.common.errors import RequestError
from batonkv.engine.offline_images import reading_images
from batonkv.images.settings import ImageSettings
from batonkv.text.chat import Chat, Function, Message
from batonkv.text.checked import convert
from batonkv.text.request_builder import RequestBuilder
from batonkv.text.tokenizer import Tokenizer
from support.models import CHAT_TEMPLATE
from support.real_templates import trl_template
from support.vision import IMAGE, Reference, asked, file_of, noise, save_vision_model

TEMPLATES = {
    "smolvlm": "idefics3",
    "llava_next": "llava",
    "mistral_medium_3_5": "mistral3",
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_vl": "qwen2_5_vl",
    "qwen3_5_think": "qwen2_5_vl",
}
ALWAYS = "llava_next", "gemma3", "qwen3_vl"
_RENAMED = dict.fromkeys(["<|image_pad|>", "<|image|>", "[IMG]"], "<image>")
_RENAMED |= {
    "<start_of_image>": "<start>",
    "<|vision_start|>": "<start>",
    "<|vision_end|>": "<end>",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: save_vision_model(tmp_path_factory.mktemp(name), name))


def template_of(name):
    return functools.reduce(lambda t, pair: t.replace(*pair), _RENAMED.items(), trl_template(name))


def builder_of(folder, template=None):
    tokenizer = Tokenizer.load(folder, template)
    return RequestBuilder.of_model(Checkpoint.open(folder), tokenizer, ImageSettings())


def prompt_of(builder, messages, **fields):
    chat = Chat(messages=convert(messages, list[Message]), **fields)
    return reading_images(builder, RequestBuilder.prompt_of, chat)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.real] * (n not in ALWAYS)) for n in TEMPLATES]
)
def test_a_models_own_template_places_a_users_images_and_keeps_a_tools(saved, name):
    folder, template = saved(TEMPLATES[name]), template_of(name)
    builder, reference = builder_of(folder, template), Reference(folder, TEMPLATES[name])
    reference.processor.tokenizer.chat_template = template
    for turn in asked(noise(0), "What?"), asked("This", noise(0), "or", noise(1, (9, 30))):
        expected = reference.inputs([turn])["input_ids"][0].tolist()
        assert prompt_of(builder, [turn]).tokens == expected

    # The results come in another order than their calls, which a template or a repair may mend.
    def result(number):
        turn = asked(f"Page {number}:", noise(number), role="tool")
        return turn | {"tool_call_id": f"call0000{number}"}

    calls = [
        {"id": f"call0000{n}", "function": {"name": "look", "arguments": "{}"}} for n in (1, 2)
    ]
    turns = [asked(noise(0), "Is <image> a tag?"), {"role": "assistant", "tool_calls": calls}]
    prompt = prompt_of(builder, [*turns, result(2), result(1)], tools=[Function("look")])
    numbers = {sha256(file_of(noise(number))).digest(): number for number in range(3)}
    assert len(prompt.images) == 3
    assert prompt.tokens.count(IMAGE) == 1 + sum(image.num_rows for image in prompt.images)
    pages = re.findall(r"Page (\d)", builder.tokenizer.decode(prompt.tokens))
    assert [numbers[image.digest] for image in prompt.images] == [0, *map(int, pages)]


def test_a_template_without_parts_gets_the_image_in_its_text(saved):
    builder = builder_of(saved("qwen2_5_vl"), CHAT_TEMPLATE)
    tokens = prompt_of(builder, [asked("See", noise(0, (8, 16)), "this")]).tokens
    assert "user\nSee<start><image><image><end>this<|im_end|>" in builder.tokenizer.decode(tokens)


def test_no_image_is_silently_lost_and_too_many_tokens_are_refused(saved):
    only_the_last = builder_of(saved("gemma4"), "{{ messages[-1].content }}")
    reply = {"role": "assistant", "content": "Yes"}
    with pytest.raises(RequestError, match="leaves out one of its images"):
        prompt_of(only_the_last, [asked(noise(0)), reply, asked("Well?")])
    with pytest.raises(RequestError, match="prompt is too long: at least"):
        prompt_of(only_the_last, [asked(*[noise(0)] * 40)])


@pytest.mark.parametrize("start", ["", "<|endoftext|>"])
def test_a_processors_template_is_used_and_its_prompt_gets_one_first_token(tmp_path, start):
    save_vision_model(tmp_path, "llava")
    (tmp_path / "chat_template.jinja").unlink()
    template = {"chat_template": start + template_of("llava_next")}
    (tmp_path / "chat_template.json").write_text(json.dumps(template))
    words = Backend.from_file(path := str(tmp_path / "tokenizer.json"))
    words.post_processor = TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 0)])
    words.save(path)
    tokens = prompt_of(builder_of(tmp_path), [asked(noise(0), "What?")]).tokens
    assert tokens[0] == 0 and tokens.count(0) == 1 and IMAGE in tokens
