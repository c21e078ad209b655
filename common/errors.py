"""Errors whose message is written for the person who caused them."""


class StartupError(Exception):
    """A flag, a file or the machine keeps a process from starting. The message is one line."""


class RequestError(Exception):
    """A request cannot be served. Each API dialect renders these fields in its own shape."""

    def __init__(
        self, message: str, *, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code
        self.status = status


class ImageError(Exception):
    """Why an image cannot be used. The message leaves it to the caller to say which."""


class RankLostError(Exception):
    """Another process of this node has died or is silent, so this one ends too."""


class ProtocolError(ConnectionError):
    """A peer sent something that ends its connection."""


def prompt_too_long(prompt_tokens: int, context_tokens: int, param: str = "prompt") -> RequestError:
    # Client libraries match on the code and on the message's first four words.
    return RequestError(
        f"prompt is too long: {prompt_tokens} tokens, but the context holds {context_tokens} "
        "and must leave room for one more",
        param=param,
        code="context_length_exceeded",
    )
