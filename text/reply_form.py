"""The form that a chat's reply may take: the grammar that enforces it, and how to read it."""

from dataclasses import dataclass, replace

from .chat import Chat
from .grammar import ReplyGrammar
from .options import Options
from .reader import Reading
from .tokenizer import Tokenizer

_ENDLESS = 1 << 30  # more tokens than any context holds


@dataclass(frozen=True)
class ReplyForm:
    grammar: str | None
    reading: Reading

    @classmethod
    def of_chat(
        cls,
        tokenizer: Tokenizer,
        chat: Chat,
        prompt: str,
        options: Options,
        format_param: str,
    ) -> "ReplyForm":
        """`prompt` is the rendered conversation, whose end says where the reply begins."""
        formats, tools = tokenizer.formats, chat.callable_tools()
        thinking = formats.reasoning.after(prompt)
        if thinking == "possible" and chat.continue_final_message:
            thinking = "over"
        reply = ReplyGrammar(
            vocabulary=tokenizer.vocabulary,
            formats=formats,
            wanted=options.structured_outputs,
            param=format_param,
            tools=tools,
            required=chat.tool_choice == "required",
            narrows_tools=chat.allowed_tools is not None and bool(tools),
            parallel=chat.allows_several_calls,
            thinking=thinking if formats.reasoning_parser or thinking == "open" else "over",
            budget=_budget(options),
        )
        if reply.enforces_form:
            thinking = reply.thinking
        grammar = reply.write()

        starts_text = not reply.enforces_form and not chat.continue_final_message
        reading = plain_reading(tokenizer, options, starts_text)
        marks = formats.reasoning.marks(thinking) + (formats.calls.fixed_texts if tools else [])
        reading = replace(
            reading,
            hidden=reading.hidden - tokenizer.vocabulary.tokens_in(marks),
            reasoning_format=formats.reasoning,
            thinking=thinking,
            # A grammar makes the model close its thoughts, and does not check what is in them.
            interruption=formats.calls.interruption if tools and not grammar else "",
            call_format=formats.calls if tools else None,
            tools={tool.name: tool.parameters or {} for tool in tools},
            only_one_call=not chat.allows_several_calls,
        )
        return cls(grammar, reading)


def completion_grammar(tokenizer: Tokenizer, options: Options, format_param: str) -> str | None:
    return ReplyGrammar(
        vocabulary=tokenizer.vocabulary,
        formats=tokenizer.formats,
        wanted=options.structured_outputs,
        param=format_param,
    ).write()


def plain_reading(tokenizer: Tokenizer, options: Options, starts_text: bool) -> Reading:
    vocabulary = tokenizer.vocabulary
    return Reading(
        vocabulary=vocabulary,
        hidden=vocabulary.special_ids if options.skip_special_tokens else frozenset(),
        starts_text=starts_text,
        stop_strings=options.stop_strings,
        keep_stop=options.include_stop_str_in_output,
        min_tokens=options.min_tokens,
    )


def _budget(options: Options) -> int | None:
    """Agents send one that is a token short of `max_tokens`. That needs no grammar."""
    budget, most = options.thinking_token_budget, options.max_tokens
    return budget if budget is not None and budget + 1 < min(most or _ENDLESS, _ENDLESS) else None
