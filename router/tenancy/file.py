"""The file of tenants. Its errors never quote it, since it holds keys."""

import logging
from collections.abc import Collection, Iterable
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
import yaml

from ...common.errors import StartupError
from .tenant import OPERATOR, PATTERNS_IN_WORDS, Tenant

log = logging.getLogger(__name__)


class TenantFile:
    """Its last good contents, and the operator as one more tenant."""

    def __init__(self, path: Path, operator_keys: Collection[str] = ()) -> None:
        self._path, self._problem = path, ""
        self._operators = {_digest(key.encode()): OPERATOR for key in operator_keys}
        try:
            self._take(self._read())
        except ValueError as error:
            raise StartupError(f"--tenants {path}: {error}") from None

    @property
    def ok(self) -> bool:
        return not self._problem

    def owner(self, keys: Iterable[bytes]) -> Tenant | None:
        """Digests are compared, so the time taken says nothing about a key."""
        return next(filter(None, (self._owners.get(_digest(key)) for key in keys)), None)

    def refresh(self) -> None:
        """It goes by contents: Kubernetes swaps a link, and a rewrite can keep the time stamp."""
        try:
            if (data := self._read()) != self._data or self._problem:
                self._take(data)
                log.info("read %d tenants from %s", len(self.tenants), self._path)
            self._problem = ""
        except ValueError as error:
            if str(error) != self._problem:
                log.error("keeping the last good tenants: %s: %s", self._path, error)
            self._problem = str(error)

    def _read(self) -> bytes:
        try:
            if self._path.exists() and not self._path.is_file():
                raise ValueError("it is not a regular file")  # a pipe can be read only once
            return self._path.read_bytes()
        except OSError as error:
            raise ValueError(error.strerror) from None

    def _take(self, data: bytes) -> None:
        tenants = parse_tenants(data)
        owners = {_digest(key.encode()): tenant for tenant in tenants for key in tenant.keys}
        self._data, self.tenants, self._owners = data, tenants, self._operators | owners


class _Contents(msgspec.Struct, forbid_unknown_fields=True):
    tenants: list[Tenant]


class _Slip(ValueError):
    pass


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """Refuses two slips that YAML reads quietly."""
        names = [str(name.value) for name, _ in node.value]
        if len(set(names)) < len(names):  # with a dash forgotten, a tenant replaces the one before
            raise _Slip(f"the map at line {node.start_mark.line + 1} has a field twice")
        for name, value in node.value:
            if value.value == "" and not value.style:  # a blank `models` would open them all
                raise _Slip(f"a field at line {name.start_mark.line + 1} has no value")
        return super().construct_mapping(node, deep)


def parse_tenants(data: bytes) -> list[Tenant]:
    try:
        # Not strict, because templates quote numbers, and YAML takes 2e5 for text.
        tenants = msgspec.convert(yaml.load(data, _Loader), _Contents, strict=False).tenants
    except (msgspec.ValidationError, _Slip) as error:
        raise ValueError(_in_words(str(error))) from None
    except Exception as error:  # a bad tag or date raises what its constructor does
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise ValueError(f"invalid YAML{place}") from None
    names: set[str] = set()
    owners: dict[str, str] = {}
    for tenant in tenants:
        if tenant.name in names:
            raise ValueError(f"two tenants are named {tenant.name}")
        names.add(tenant.name)
        for key in tenant.keys:
            if owners.setdefault(key, tenant.name) != tenant.name:
                raise ValueError(f"{owners[key]} and {tenant.name} have a key in common")
    return tenants


def _in_words(message: str) -> str:
    for pattern, words in PATTERNS_IN_WORDS.items():
        message = message.replace(f"`str` matching regex {pattern!r}", words)
    return message


def _digest(key: bytes) -> bytes:
    return sha256(key).digest()
