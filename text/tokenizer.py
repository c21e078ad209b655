"""A model's tokenizer and chat template."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import tokenizers

from ..checkpoint.files import read_json
from ..common.errors import RequestError, StartupError
from .chat import JsonObject
from .detokenizer import Detokenizer
from .formats import Formats
from .formats.checking import checked
from .formats.deepseek_prompt import DEEPSEEK_V32_TEMPLATE
from .framing import Frame
from .loading import load_tokenizer
from .template import ChatTemplate
from .vocabulary import Vocabulary

log = logging.getLogger(__name__)


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        eos_token_id: int | None,
        formats: Formats,
        template: ChatTemplate | None,
        generates: bool = True,
    ) -> None:
        self._backend = backend
        self._backend.no_truncation()  # some tokenizer files keep these settings from training
        self._backend.no_padding()
        self._template = template
        self.formats = formats
        self.vocabulary = Vocabulary(self._backend, exact=generates)
        self.eos_token_id = eos_token_id
        self.longest_token_bytes = max(map(len, self.vocabulary.pieces))

    @classmethod
    def load(
        cls,
        folder: Path,
        chat_template: str | None = None,
        tool_call_parser: str | None = None,
        *,
        reasoning_parser: str | None = None,
        trust_remote_code: bool = False,
        template_defaults: JsonObject | None = None,
        generates: bool = True,
    ) -> "Tokenizer":
        """`chat_template` is a file or the template itself, and replaces the model's own.

        `template_defaults` are the template's variables where a request does not set them.
        """
        loaded, backend = load_tokenizer(folder, trust_remote_code)
        if chat_template is not None:
            loaded.chat_template = read_template(chat_template)
        loaded.chat_template = loaded.chat_template or _built_in_template(folder, tool_call_parser)
        named = loaded.chat_template or {}  # one template, or several by name
        sources = list(named.values()) if isinstance(named, dict) else [named]
        for source in sources:
            _check_syntax(source, "--chat-template" if chat_template else f"{folder}'s template")
        tokens = {token.content for token in backend.get_added_tokens_decoder().values()}
        formats = Formats.choose("\n".join(sources), tokens, tool_call_parser, reasoning_parser)
        if not tool_call_parser:
            formats = checked(formats, loaded)
        if sources:
            names = formats.tool_call_parser, formats.reasoning_parser or "none"
            log.debug("tool calls are read as %s, and reasoning as %s", *names)
        template = ChatTemplate(loaded, formats, template_defaults or {}) if sources else None
        return cls(backend, loaded.eos_token_id, formats, template, generates)

    @property
    def template(self) -> ChatTemplate:
        if self._template is None:
            raise RequestError(
                "messages: this model has no chat template; start the server with --chat-template",
                param="messages",
            )
        return self._template

    @cached_property
    def frame(self) -> Frame:
        return Frame.of(self._backend, "a")

    @cached_property
    def pair_frame(self) -> Frame:
        return Frame.of(self._backend, "a", "b")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL and keeps no offsets.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        hidden = self.vocabulary.special_ids if skip_special_tokens else frozenset()
        stream = Detokenizer(self.vocabulary, hidden, starts_text=True)
        return "".join(map(stream.feed, tokens)) + stream.flush()


def _built_in_template(folder: Path, tool_call_parser: str | None) -> str | None:
    """For a tokenizer that has none."""
    if (of_processor := folder / "chat_template.json").exists():
        return read_json(of_processor).get("chat_template")
    config = folder / "config.json"
    model_type = read_json(config).get("model_type") if config.exists() else None
    return DEEPSEEK_V32_TEMPLATE if "deepseek_v32" in (model_type, tool_call_parser) else None


def read_template(value: str) -> str:
    if "{{" in value or "{%" in value:
        return value
    try:
        source = Path(value).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StartupError(
            f"--chat-template {value!r} is neither a template nor a readable file: {reason}"
        ) from None
    if "{{" not in source:
        raise StartupError(f"--chat-template {value!r} holds no template")
    return source


def _check_syntax(source: str, origin: str) -> None:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template([], chat_template=source)  # compiles it, and renders nothing
    except TemplateSyntaxError as error:
        raise StartupError(f"{origin}, line {error.lineno}: {error.message}") from None
