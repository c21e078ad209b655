"""What a model would write, taken from its own chat template, and what the server reads in it."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import llguidance
from transformers import AutoTokenizer

from batonkv.protocol.generation import Token
from batonkv.text.chat import Chat, FunctionCall, Message, ToolCall
from batonkv.text.loading import load_grammar_tokenizer
from batonkv.text.options import Options
from batonkv.text.reader import ChoiceReader, join_choices
from batonkv.text.reply_form import ReplyForm
from batonkv.text.tokenizer import Tokenizer

from .models import CHAT_TEMPLATE, save_byte_tokenizer

QUESTION = Message("user", "Hello")

# What real tokenizers have single tokens for.
MARKERS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<|tool_call|>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
    *("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<｜tool▁sep｜>", "｜DSML｜"),
    *("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
    *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_begin|>"),
    *("<|tool_call_argument_begin|>", "<|tool_call_end|>", "<|tool_call_start|>"),
    *("<minimax:tool_call>", "</minimax:tool_call>", "<|python_start|>", "<|python_end|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    *("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>"),
]
_END_OF_TURN = re.compile(
    r"<\|(im_end|eot_id|eom_id|eot|eom|end_of_text|call|return|observation|user)\|>|</s>|\[e~\["
    r"|<｜end▁of▁sentence｜>|<turn\|>|<\|tool_response>|<end_of_turn>|</assistant>"
)


def save_tokenizer(folder, markers=MARKERS, base=None, special=True):
    """With one token for each byte, unless `base` is a folder with a real vocabulary."""
    if base is None:
        save_byte_tokenizer(folder)
    tokenizer = AutoTokenizer.from_pretrained(base or folder)
    tokenizer.add_tokens(list(markers), special_tokens=special)
    tokenizer.bos_token = "<|endoftext|>"
    tokenizer.save_pretrained(folder)
    return folder


def turn(calls=(), text="", thoughts=None):
    """An assistant's turn. Each call is a name and its arguments."""
    made = [
        ToolCall(FunctionCall(name, json.dumps(arguments)), f"call{index:05}")
        for index, (name, arguments) in enumerate(calls)
    ]
    return Message("assistant", text, reasoning_content=thoughts, tool_calls=made or None)


class Model:
    """A tokenizer and a template, without weights."""

    def __init__(
        self, folder, template, tool_call_parser=None, trust_remote_code=False, **variables
    ):
        self.tokenizer = Tokenizer.load(
            folder,
            template,
            tool_call_parser,
            trust_remote_code=trust_remote_code,
            template_defaults=variables,
        )
        self.formats, self.eos = self.tokenizer.formats, self.tokenizer.eos_token_id
        self.grammar_tokenizer = load_grammar_tokenizer(folder, self.eos, trust_remote_code)

    def render(self, messages, **chat):
        return self.tokenizer.template.render(Chat(messages=messages, **chat))

    def writes(self, reply, tools=()):
        """The text that the template gives a turn, without what opens and ends every turn."""
        prompt = self.render([QUESTION], tools=list(tools))
        whole = self.render([QUESTION, reply], tools=list(tools), add_generation_prompt=False)
        start = next((at for at, ours in enumerate(prompt) if whole[at] != ours), len(prompt))
        if not whole.startswith(prompt):  # they may part in the middle of a marker
            start = re.search(r"(<[^<>]*)?\Z", whole[:start]).start()
        return _END_OF_TURN.split(whole[start:])[0]

    def form(self, options=None, **chat):
        chat = Chat(messages=[QUESTION], **chat)
        prompt = self.tokenizer.template.render(chat)
        return ReplyForm.of_chat(self.tokenizer, chat, prompt, options or Options(), "format")

    def tokens(self, text):
        return self.tokenizer.encode(text, False)

    def matcher(self, form):
        matcher = llguidance.LLMatcher(self.grammar_tokenizer, form.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, form, text):
        matcher = self.matcher(form)
        return matcher.consume_tokens(self.tokens(text)) and matcher.is_accepting()

    def read(self, form, text):
        return understood(deltas(form.reading, self.tokens(text)))


def deltas(reading, tokens, finish="stop"):
    reader, read = ChoiceReader(reading, 0), []
    for position, token in enumerate([*tokens, 0] if finish == "stop" else tokens):
        is_last = position == len(tokens) - (finish != "stop")
        read.append(reader.read(Token(0, position, token, finish if is_last else None)))
        if reader.finished:
            break
    return read


def deltas_of_pieces(reading, pieces, finish="stop"):
    """As if each piece of text were a token."""
    vocabulary = SimpleNamespace(piece=lambda token: pieces[token].encode(), pads_text=False)
    reading = replace(reading, vocabulary=vocabulary, hidden=frozenset())
    return deltas(reading, range(len(pieces)), finish)


def understood(read):
    """The thoughts, the text, and each call's name and arguments."""
    (whole,) = join_choices(read)
    calls = [(call.name, json.loads(call.arguments)) for call in whole.calls]
    return whole.reasoning, whole.text, calls


def template_of(*formats):
    """A plain template in which these formats are detected."""
    signs = " ".join(sign for form in formats for sign in form.signs)
    start = "<|start|>assistant" * ("<|channel|>" in signs)
    return f"{{# tools {signs} #}}{CHAT_TEMPLATE}{start}"
