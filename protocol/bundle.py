"""How a router that was never told of a model learns it from a node."""

import hmac
from hashlib import sha256

import msgspec

from .connection import proof_of
from .messages import Message


class WantBundle(Message, frozen=True, tag="WantBundle"):
    """Opens a connection to a node whose `ModelCard` has a digest."""


class Bundle(Message, frozen=True, tag="Bundle"):
    """All that a router needs of a model: no weights."""

    flags: list[str]  # as `batonkv router` takes them
    files: dict[str, bytes]  # by relative path
    proof: str = ""  # of the digest: the handshake shows only that the caller holds the secret

    def digest(self) -> str:
        digests = {name: sha256(content).digest() for name, content in self.files.items()}
        return sha256(msgspec.json.encode([self.flags, digests], order="sorted")).hexdigest()

    def signed(self, secret: str) -> "Bundle":
        # Under a key of its own: in a handshake, a router signs whatever boot id it was told.
        return msgspec.structs.replace(self, proof=proof_of(f"bundle:{secret}", self.digest()))

    def is_signed(self, secret: str) -> bool:
        return hmac.compare_digest(self.proof.encode(), self.signed(secret).proof.encode())
