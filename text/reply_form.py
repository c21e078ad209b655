"""The form that a chat's reply may take: the grammar that enforces it, and how to read it."""

from dataclasses import dataclass, replace

from .chat import Chat, Function
from .grammar import GrammarWriter
from .options import Options
from .reader import Reading
from .reasoning import END_THINK, THINK, Thinking
from .tokenizer import Tokenizer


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
        thinking: Thinking = "possible"
        if prompt.rstrip().endswith(THINK):
            thinking = "open"
        elif chat.continue_final_message or prompt.rstrip().endswith(END_THINK):
            thinking = "over"
        grammar = None
        if writer := _chat_grammar(tokenizer, chat, tools, options, format_param):
            if thinking == "possible" and not formats.reasoning_parser:
                thinking = "over"
            grammar = writer.finish(thinking)

        reading = plain_reading(tokenizer, options, not grammar and not chat.continue_final_message)
        markers = formats.calls.markers if tools else []
        markers += [THINK, END_THINK] if thinking != "over" else []
        shown = {tokenizer.vocabulary.markers.get(marker) for marker in markers}
        reading = replace(
            reading,
            hidden=reading.hidden - shown,
            thinking=thinking,
            call_format=formats.calls if tools else None,
            tool_names={tool.name for tool in tools},
            only_one_call=not chat.allows_several_calls,
        )
        return cls(grammar, reading)


def completion_grammar(tokenizer: Tokenizer, options: Options, format_param: str) -> str | None:
    if not options.structured_outputs:
        return None
    writer = GrammarWriter(tokenizer.vocabulary)
    writer.allow_format(options.structured_outputs, format_param)
    return writer.finish("over")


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


def _chat_grammar(
    tokenizer: Tokenizer, chat: Chat, tools: list[Function], options: Options, format_param: str
) -> GrammarWriter | None:
    required = chat.tool_choice == "required"
    wanted = options.structured_outputs
    if not (wanted or required or any(tool.strict for tool in tools)):
        return None
    writer = GrammarWriter(tokenizer.vocabulary)
    if wanted and not required:
        writer.allow_format(wanted, format_param)
    if tools:
        writer.allow_calls(
            tools,
            tokenizer.formats.calls,
            parallel=chat.allows_several_calls,
            forced=required or wanted is not None,
        )
    return writer
