import json
import re

import jsonschema
import pytest

from batonkv.common.errors import RequestError
from batonkv.engine import LLM, SamplingParams
from support.models import REAL_MODEL


def record(**properties):
    required = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | required


VALUES = [
    {"type": "boolean"},
    {"type": "integer", "minimum": -5, "maximum": 120},
    {"type": "integer", "multipleOf": 7, "exclusiveMinimum": 0, "maximum": 900},
    {"type": "number", "minimum": 0.25, "exclusiveMaximum": 3},
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uuid"},
    {"enum": ["界", 'a"b', 3, None]},
    {"const": {"k": [1, None]}},
    {"type": ["string", "null"]},
    {"anyOf": [{"type": "integer"}, {"type": "array", "items": {"type": "null"}}]},
    {"oneOf": [record(kind={"const": "a"}), record(kind={"const": "b"}, n={"type": "integer"})]},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 9}]},
    {"type": "array", "prefixItems": [{"type": "boolean"}, {"type": "string"}], "items": False},
    {"type": "object", "additionalProperties": {"type": "boolean"}},
    {"type": "object", "properties": {"optional": {"type": "integer"}}},
]
SCHEMAS = [
    *VALUES,
    *({"type": "array", "items": value, "minItems": 1, "maxItems": 3} for value in VALUES),
    *(record(a=value, b=VALUES[index - 1]) for index, value in enumerate(VALUES)),
    record(next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    {"$defs": {"flag": {"type": "boolean"}}} | record(flag={"$ref": "#/$defs/flag"}),
]


def replies(llm, wanted, count=1, **params):
    """A random model would seldom close a string or a list, so closing is encouraged."""
    closers = {llm._builder.tokenizer.encode(mark)[0]: 4 for mark in '"]},'}
    params = {"max_tokens": 400, "logit_bias": closers, "seed": 1, "n": count} | params
    each = [SamplingParams(structured_outputs=one, **params) for one in wanted]
    return [result.outputs for result in llm.generate(["x"] * len(each), each, use_tqdm=False)]


def test_every_reply_that_ends_with_stop_validates(llm):
    assert len(SCHEMAS) >= 50
    results = replies(llm, [{"json": schema} for schema in SCHEMAS], count=4)
    for schema, outputs in zip(SCHEMAS, results, strict=True):
        finished = [output.text for output in outputs if output.finish_reason == "stop"]
        assert finished, schema
        for text in finished:
            jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"regex": r"\d{3}/[a-c]+\."}, r"[0-9]{3}/[a-c]+\."),
        ({"choice": ["yes", "yes!", '🦉 "no"']}, 'yes!?|🦉 "no"'),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'start: WORD ("," WORD)~2\nWORD: /[a-z]{2}/'}, r"[a-z]{2}(,[a-z]{2}){2}"),
        ({"json": '{"type": "boolean"}'}, "true|false"),
        ({"json_object": True}, r"\{.*\}"),
    ],
)
def test_each_kind_of_constraint_holds(llm, wanted, pattern):
    (outputs,) = replies(llm, [wanted], count=8)
    finished = [output.text for output in outputs if output.finish_reason == "stop"]
    assert finished and all(re.fullmatch(pattern, text) for text in finished)


def test_a_grammar_gives_the_same_tokens_after_preemption(llm, cramped_llm):
    wanted, before = [{"regex": "([a-z][0-9]){40}"}], cramped_llm._scheduler.preemptions
    assert replies(cramped_llm, wanted, count=3) == replies(llm, wanted, count=3)
    assert cramped_llm._scheduler.preemptions > before


def test_a_grammar_that_would_slow_every_step_is_given_up(llm):
    explosive = 'start: s "!"\ns: s s s | s s | "a"'
    only_a = {llm._builder.tokenizer.encode("a")[0]: 100}
    with pytest.raises(RequestError, match="ms a token"):
        replies(llm, [{"grammar": explosive}], max_tokens=2000, logit_bias=only_a)
    assert replies(llm, [{"choice": ["ok"]}])[0][0].text == "ok"


def test_the_real_model_keeps_to_a_schema_that_it_was_not_asked_for():
    llm = LLM(REAL_MODEL, num_blocks=64)
    story = [{"role": "user", "content": "Tell me a story"}]
    schemas = record(ok={"type": "boolean"}), record(why=VALUES[4], answer={"type": "boolean"})
    params = [
        SamplingParams(structured_outputs={"json": s}, temperature=0, max_tokens=40)
        for s in schemas
    ]
    flag, reasoned = (r.outputs[0] for r in llm.chat([story] * 2, params, use_tqdm=False))
    assert re.fullmatch(r'\{"ok": ?(true|false)\}', flag.text) and flag.finish_reason == "stop"
    assert list(json.loads(reasoned.text)) == ["why", "answer"]
