"""Tokenizers of the two families, and chat templates that write each tool-call format."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import TokenizersBackend

from .models import CHAT_TEMPLATE

_TOOLS = "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"
_CALL = '{"name": "{{ c.function.name }}", "KEY": {{ c.function.arguments | tojson }} }'


def _template(call: str, extra: str = "") -> str:
    return (
        _TOOLS + extra + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls %}" + call + "{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


TOOL_TEMPLATES = {
    "hermes": _template("<tool_call>" + _CALL.replace("KEY", "arguments") + "</tool_call>"),
    "llama3_json": _template(_CALL.replace("KEY", "parameters"), "Environment: ipython\n"),
    "mistral": _template(
        "{% if c.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
        "[TOOL_CALLS][" + _CALL.replace("KEY", "arguments") + "]"
    ),
}
# After one system turn, user and assistant must alternate.
STRICT_TEMPLATE = (
    "{% for m in messages[(messages[0].role == 'system') | int :] %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('out of turn') }}"
    "{% endif %}{% endfor %}" + CHAT_TEMPLATE
)
MARKERS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "<think>", "</think>"]


def save_sentencepiece_tokenizer(folder, chat_template="{{ bos_token }}" + CHAT_TEMPLATE):
    """As Llama 2's: spaces are "▁", unknown characters fall back to bytes, and a BOS is added."""
    specials = ["<unk>", "<s>", "</s>"]
    merges = [("▁", "a"), ("▁", "b"), ("▁", "▁"), ("a", "b"), ("▁a", "b")]
    pieces = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab界"]
    pieces += [left + right for left, right in merges]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(specials + MARKERS)
    TokenizersBackend(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    ).save_pretrained(folder)
    return folder
