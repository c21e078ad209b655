"""vLLM's /tokenize and /detokenize."""

from typing import Any, ClassVar

from msgspec import Struct

from ...text.chat import Chat, JsonObject, Message, Tool
from ...text.checked import bad_field
from .dialect import Context, Endpoint


class _Body(Struct, kw_only=True, forbid_unknown_fields=True):
    harmless: ClassVar[frozenset[str]] = frozenset({"user"})
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}

    model: str | None = None


class TokenizeRequest(_Body, kw_only=True):
    """Give a prompt or messages."""

    prompt: str | None = None
    messages: list[Message] | None = None
    tools: list[Tool] = []
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = {}
    return_token_strs: bool = False


class Tokenized(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeRequest(_Body, kw_only=True):
    tokens: list[int]


class Detokenized(Struct):
    prompt: str


def _tokenize(body: TokenizeRequest, context: Context) -> Tokenized:
    builder = context.builder
    if body.prompt is not None and body.messages is None:
        tokens = builder.encode(body.prompt, body.add_special_tokens is not False, "prompt")
    elif body.messages is not None and body.prompt is None:
        chat = Chat(
            messages=body.messages,
            tools=[tool.function for tool in body.tools],
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            template_arguments=body.chat_template_kwargs,
        )
        tokens = builder.prompt_of(chat, body.add_special_tokens).tokens
    else:
        raise bad_field("prompt", "give either prompt or messages")
    names = list(map(builder.tokenizer.vocabulary.name, tokens)) if body.return_token_strs else None
    return Tokenized(len(tokens), builder.context_tokens, tokens, names)


def _detokenize(body: DetokenizeRequest, context: Context) -> Detokenized:
    context.builder.check_ids(body.tokens, "tokens")
    return Detokenized(context.builder.tokenizer.decode(body.tokens))


ENDPOINTS = [
    Endpoint(
        "/tokenize", "Text or messages to tokens", TokenizeRequest, Tokenized, _tokenize, tasks=()
    ),
    Endpoint(
        "/detokenize", "Tokens to text", DetokenizeRequest, Detokenized, _detokenize, tasks=()
    ),
]
