"""Whatever a format's grammar lets a model write, its parser reads as calls that fit the schema."""

import functools
import random
from datetime import date
from itertools import product
from pathlib import Path
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from batonkv.checkpoint.files import find_model
from batonkv.common.errors import RequestError
from batonkv.text.chat import MAX_TOOLS, Function
from batonkv.text.formats import CALL_FORMATS
from batonkv.text.formats.gemma import GEMMA4
from batonkv.text.formats.mistral import MISTRAL_ARGS, MISTRAL_LIST
from support.models import REAL_MODEL
from support.replies import MARKERS, Model, deltas, save_tokenizer, template_of, understood
from support.templates import save_sentencepiece_tokenizer

each_format = pytest.mark.parametrize("form", CALL_FORMATS, ids=lambda form: form.names[0])


class Tree(pydantic.BaseModel, extra="forbid"):
    label: Literal["leaf", "leaves", 3]
    children: list["Tree"] = pydantic.Field([], max_length=2)


class Plan(pydantic.BaseModel, extra="forbid"):
    title: str
    code: str = pydantic.Field(pattern=r"^[A-Z]{2}\d$")
    short: str = pydantic.Field("", max_length=3)
    count: int = pydantic.Field(ge=-5, le=300)
    mode: Literal["1", "true", "read", "read all"] | None = None
    due: date | None = None
    done: bool = False
    pair: tuple[int, str] | None = None
    sizes: dict[str, int] = {}
    tree: Tree | None = None


class Upload(pydantic.BaseModel):
    """None of these can be enforced in full."""

    path: Path
    data: bytes
    key: pydantic.UUID4
    parts: set[int]


LOOK_AHEAD = {
    "type": "object",
    "properties": {
        "to": {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+$"},
        "copies": {"type": "integer", "minimum": 1, "maximum": 3},
    },
    "required": ["to", "copies"],
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    real = find_model(REAL_MODEL, weights=False)
    pieces = save_sentencepiece_tokenizer(tmp_path_factory.mktemp("base"))
    return {
        "bytes": save_tokenizer(tmp_path_factory.mktemp("bytes")),
        "spelt out": save_tokenizer(tmp_path_factory.mktemp("spelt"), markers=[]),
        "not special": save_tokenizer(tmp_path_factory.mktemp("plain"), special=False),
        "sentencepiece": save_tokenizer(tmp_path_factory.mktemp("pieces"), base=pieces),
        "real": save_tokenizer(tmp_path_factory.mktemp("real"), MARKERS, real),
    }


@functools.cache
def _model(folder, template):
    return Model(folder, template)


def model_of(folder, form):
    model = _model(folder, template_of(form))
    assert model.formats.calls is form
    return model


def wander(model, form, seed, closers):
    """A reply of random tokens. It leans to what ends a value, so that it ends."""
    chance, matcher, tokens = random.Random(seed), model.matcher(form), []
    closers = [model.tokens(each) for each in closers if each]
    while len(tokens) < 3000:
        if matcher.is_accepting() and tokens and chance.random() < 0.7:
            return tokens
        whole = [each for each in closers if matcher.validate_tokens(each) == len(each)]
        if whole and chance.random() < 0.3:
            step = chance.choice(whole)
        else:
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), "u1"), bitorder="little")
            mask[model.eos] = 0
            if not mask.any():
                assert matcher.is_accepting(), model.tokenizer.decode(tokens)
                return tokens
            step = [int(chance.choice(np.flatnonzero(mask)))]
        assert matcher.consume_tokens(step), (model.tokenizer.decode(tokens), matcher.get_error())
        tokens += step
    raise AssertionError(f"no end to {model.tokenizer.decode(tokens)!r}")


def random_calls(model, tools, replies, **chat):
    form = model.form(tools=tools, **{"tool_choice": "required"} | chat)
    calls, thoughts = model.formats.calls, model.formats.reasoning
    closers = [*"\"'}]),", calls.opener, thoughts.closer, *calls.fixed_texts]
    closers += ["\n" + each for each in calls.fixed_texts]
    for seed in range(replies):
        tokens = wander(model, form, seed, closers)
        print(repr(model.tokenizer.decode(tokens)))  # shown if the test fails
        _, text, found = understood(deltas(form.reading, tokens))
        assert chat or (found and not text)
        yield from found


WALKS = [
    *product(CALL_FORMATS, ["bytes", "spelt out"], [6]),
    *product(CALL_FORMATS, ["not special"], [2]),
    *product([GEMMA4, MISTRAL_ARGS, MISTRAL_LIST], ["sentencepiece"], [4]),
    *(pytest.param(form, "real", 20, marks=pytest.mark.real) for form in CALL_FORMATS),
]


@pytest.mark.parametrize(
    ("form", "vocabulary", "replies"), WALKS, ids=lambda each: getattr(each, "names", [None])[0]
)
def test_any_reply_that_the_grammar_allows_fits_the_schema(folders, form, vocabulary, replies):
    schemas = {"plan": Plan.model_json_schema(), "plant": Tree.model_json_schema()}
    tools = [Function(name, parameters=schema, strict=True) for name, schema in schemas.items()]
    model = model_of(folders[vocabulary], form)
    calls = [
        *random_calls(model, tools, replies),
        *random_calls(model, tools, 4, tool_choice="auto"),
    ]
    leaf = form.write([{"name": "plant", "arguments": {"label": "leaves"}}])
    assert model.allows(model.form(tools=tools, tool_choice="required"), leaf)
    for name, arguments in calls:
        jsonschema.validate(arguments, schemas[name], format_checker=jsonschema.FormatChecker())


@each_format
def test_a_tool_that_is_not_strict_is_enforced_as_far_as_it_can_be(folders, form):
    model = model_of(folders["bytes"], form)
    for _, sent in random_calls(model, [Function("mail", parameters=LOOK_AHEAD)], 3):
        assert isinstance(sent["to"], str) and sent["copies"] in (1, 2, 3)
    schema = Upload.model_json_schema()
    for _, sent in random_calls(model, [Function("upload", parameters=schema)], 3):
        assert sent.keys() == {"path", "data", "key", "parts"}
        assert all(isinstance(part, int) for part in sent["parts"])
    for refused in (LOOK_AHEAD, schema):
        with pytest.raises(RequestError, match="tools: f cannot be enforced"):
            model.form(tools=[Function("f", parameters=refused, strict=True)])


@each_format
@pytest.mark.parametrize("properties", [{}, {"on": {"type": "boolean"}}])
def test_a_forced_call_has_no_invented_keys(folders, form, properties):
    model = model_of(folders["bytes"], form)
    tools = [Function("f", parameters={"type": "object", "properties": properties})]
    assert all(sent.keys() <= properties.keys() for _, sent in random_calls(model, tools, 4))
    invented = model.formats.calls.write([{"name": "f", "arguments": {"an_argument": "a"}}])
    assert not model.allows(model.form(tools=tools, tool_choice="required"), invented)


@each_format
def test_a_named_tool_is_called_once_and_no_other(folders, form):
    model = model_of(folders["bytes"], form)
    named = model.form(tools=list(map(Function, "fg")), tool_choice="required", only_tool="g")

    def allows(names):
        return model.allows(named, form.write([{"name": each, "arguments": {}} for each in names]))

    assert [allows(names) for names in ("g", "f", "gg", "")] == [True, False, False, False]


@each_format
def test_of_more_tools_than_a_grammar_can_hold_one_is_still_called(folders, form):
    def tool(number):
        keys = {f"key{number}_{each}": {"type": "integer"} for each in range(9)}
        return Function(f"f{number}", parameters={"type": "object", "properties": keys})

    model = model_of(folders["bytes"], form)
    reply = model.form(tools=list(map(tool, range(MAX_TOOLS))), tool_choice="required")
    for name, allowed in (("f1000", True), ("g", False)):
        call = form.write([{"name": name, "arguments": {"key1000_1": 1}}])
        assert model.allows(reply, call) == allowed
