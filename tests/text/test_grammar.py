"""What the grammars for tool choices allow, with markers as single tokens and spelt out."""

from dataclasses import replace

import llguidance
import pytest

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.text.chat import Chat, Function, Message
from batonkv.text.loading import load_grammar_tokenizer
from batonkv.text.options import Options, StructuredOutputs
from batonkv.text.request_builder import Extras, RequestBuilder
from batonkv.text.tokenizer import Tokenizer
from support.templates import TOOL_TEMPLATES, save_sentencepiece_tokenizer

SCHEMA = {
    "$defs": {"count": {"type": "integer"}},
    "properties": {"x": {"$ref": "#/$defs/count"}},
    "required": ["x"],
    "additionalProperties": False,
}
TOOLS = [Function("f", parameters=SCHEMA, strict=True), Function("g")]


def written(form, *calls):
    key = "parameters" if form == "llama3_json" else "arguments"
    objects = [f'{{"name": "{name}", "{key}": {arguments}}}' for name, arguments in calls]
    return {
        "hermes": "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in objects),
        "llama3_json": "; ".join(objects),
        "mistral": f"[TOOL_CALLS][{', '.join(objects)}]",
    }[form]


@pytest.fixture(scope="module", params=["spelt out", "single tokens"])
def folder(request, tiny_model, tmp_path_factory):
    if request.param == "spelt out":
        return tiny_model
    return save_sentencepiece_tokenizer(tmp_path_factory.mktemp("markers"))


@pytest.fixture
def allowed(tiny_model, folder):
    def judge(template, wanted=None, **chat):
        tokenizer = Tokenizer.load(folder, template)
        builder = replace(
            RequestBuilder.of_model(Checkpoint.open(tiny_model), tokenizer), vocab_size=300
        )
        chat = Chat(messages=[Message("user", "a")], **chat)
        job = builder.chat(chat, Options(structured_outputs=wanted), Extras())

        def allows(reply):
            vocabulary = load_grammar_tokenizer(folder, 2)
            matcher = llguidance.LLMatcher(vocabulary, job.request.sampling.grammar, log_level=0)
            assert not matcher.is_error(), matcher.get_error()
            # After a special token, SentencePiece adds no space of its own.
            tokens = tokenizer.encode(tokenizer.decode([2]) + reply, False)[1:]
            return matcher.consume_tokens(tokens) and matcher.is_accepting()

        return allows

    return judge


GOOD, BAD, OTHER = ("f", '{"x": 1}'), ("f", '{"x": "1"}'), ("g", "{}")


@pytest.mark.parametrize("form", TOOL_TEMPLATES)
def test_each_tool_choice_allows_what_it_should(allowed, form):
    replies = {
        "text": "Hello",
        "json": '{"a": 1}',
        "good": written(form, GOOD),
        "bad": written(form, BAD),
        "other": written(form, OTHER),
        "two": written(form, GOOD, OTHER),
        "unknown": written(form, ("h", "{}")),
    }

    def kinds(wanted=None, **chat):
        allows = allowed(TOOL_TEMPLATES[form], wanted, tools=TOOLS, **chat)
        return {kind for kind, reply in replies.items() if allows(reply)}

    assert kinds(tool_choice="required") == {"good", "other", "two"}
    assert kinds(tool_choice="required", parallel_tool_calls=False) == {"good", "other"}
    assert kinds(tool_choice="required", only_tool="f") == {"good"}
    assert kinds() - {"json"} == {"text", "good", "other", "two"}
    assert kinds(allowed_tools=frozenset("g")) - {"json"} == {"text", "other"}
    schema = StructuredOutputs(json={"type": "object", "required": ["a"]})
    assert kinds(schema) == {"json", "good", "other", "two"}


def test_a_thinking_model_may_think_before_its_structured_answer(allowed):
    template = "{# </think> #}" + TOOL_TEMPLATES["hermes"]
    wanted = StructuredOutputs(choice=["yes"])
    allows = allowed(template, wanted)
    assert allows("yes") and allows("<think>no?</think>\n\nyes")
    assert not allows("<think>no?</think>no")
    opened = allowed(template + "<think>\n", wanted)
    assert opened("no?</think>yes") and not opened("yes")
    assert not allowed(TOOL_TEMPLATES["hermes"], wanted)("<think>no?</think>yes")
