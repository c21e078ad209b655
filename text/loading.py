"""A folder's tokenizer files, read into the form of the tokenizers library."""

import os
from codecs import BOM_UTF8
from pathlib import Path
from typing import Any

import llguidance
import msgspec
import tokenizers

from ..checkpoint.unmarked import unmarked
from ..common.errors import StartupError

_SAMPLE = "Hello,  world! It's 2048.\n\n\tdef f(x):\n    return '界🦉é'"


def load_tokenizer(folder: Path, trust_remote_code: bool) -> tuple[Any, tokenizers.Tokenizer]:
    """transformers' object, which renders templates, and the one that encodes."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
    try:
        with unmarked(folder) as readable:
            return _load(readable, trust_remote_code)
    except Exception as error:  # the tokenizers library raises the base class
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        lack = "" if (folder / "tokenizer.json").exists() else ", which has no tokenizer.json"
        raise StartupError(f"cannot load the tokenizer in {folder}{lack}: {reason}") from None


def _load(folder: Path, trust_remote_code: bool) -> tuple[Any, tokenizers.Tokenizer]:
    from transformers import AutoTokenizer, TokenizersBackend

    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if not isinstance(loaded, TokenizersBackend):
        return loaded, _converted(loaded, folder)
    if _lost_byte_level(loaded.backend_tokenizer, folder):
        loaded = TokenizersBackend.from_pretrained(folder)
    if not loaded.backend_tokenizer.encode(_SAMPLE, add_special_tokens=False).ids:
        raise ValueError("it has no vocabulary")
    return loaded, loaded.backend_tokenizer


def load_grammar_tokenizer(
    folder: Path, eos_token: int | None, trust_remote_code: bool = False
) -> llguidance.LLTokenizer:
    if (path := folder / "tokenizer.json").exists():
        source = path.read_bytes().removeprefix(BOM_UTF8)
    else:
        source = load_tokenizer(folder, trust_remote_code)[1].to_str().encode()
    parts = msgspec.json.decode(source, type=dict[str, msgspec.Raw])
    source = msgspec.json.encode({**parts, "padding": None, "truncation": None})
    return llguidance.LLTokenizer(source.decode(), eos_token=eos_token)


class _Decoder(msgspec.Struct):
    type: str


class _File(msgspec.Struct):
    decoder: _Decoder | None = None


def _lost_byte_level(backend: tokenizers.Tokenizer, folder: Path) -> bool:
    """DeepSeek's files name Llama 2's class. Before 5.23, transformers then drops their spaces."""
    path = folder / "tokenizer.json"
    if isinstance(backend.decoder, tokenizers.decoders.ByteLevel) or not path.exists():
        return False
    return msgspec.json.decode(path.read_bytes(), type=_File).decoder == _Decoder("ByteLevel")


def _converted(loaded: Any, folder: Path) -> tokenizers.Tokenizer:
    """A tokenizer that is written in Python, around tiktoken (as Kimi's is) or SentencePiece."""
    from transformers import TokenizersBackend

    encodings = [each for each in vars(loaded).values() if hasattr(each, "_mergeable_ranks")]
    if encodings:
        backend = _of_tiktoken(encodings[0], loaded)
    else:
        backend = TokenizersBackend.from_pretrained(folder).backend_tokenizer
    if backend.encode(_SAMPLE).ids != loaded.encode(_SAMPLE):
        raise ValueError(f"{type(loaded).__name__} has no exact form in the tokenizers library")
    return backend


def _of_tiktoken(encoding: Any, loaded: Any) -> tokenizers.Tokenizer:
    from transformers.convert_slow_tokenizer import TikTokenConverter

    converter: Any = TikTokenConverter(pattern=encoding._pat_str)
    converter.load_tiktoken_bpe = lambda path: encoding._mergeable_ranks
    backend: tokenizers.Tokenizer = converter.converted()
    ids = encoding._special_tokens
    special = {str(each) for each in loaded.added_tokens_decoder.values() if each.special}
    backend.add_tokens(
        [
            tokenizers.AddedToken(text, special=text in special, normalized=False)
            for text in sorted(ids, key=ids.get)
        ]
    )
    if any(backend.token_to_id(text) != token for text, token in ids.items()):
        raise ValueError("its special tokens do not follow its vocabulary without a gap")
    return backend
