"""What a node packs so that a router can open its model, and how the router reads it."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.files import ModelFiles
from ..checkpoint.small_files import small_files
from ..checkpoint.weight_sample import sample_weights
from ..common.errors import StartupError
from ..protocol.bundle import Bundle
from ..protocol.cluster import ModelCard
from .flags import ModelFlags, ProcessFlags, RouterFlags
from .groups import as_arguments
from .model_flags import OF_ONE_MODEL, only, split, with_flags, without

RouterGroups = tuple[ModelFlags, ProcessFlags, RouterFlags]

_MODEL, _TOKENIZER = "model", "tokenizer"
_TEMPLATE, _GENERATION = "chat_template.jinja", "generation_config.json"
# What these name on a node's machine travels as files.
_PLACES = "revision", "download_dir", "tokenizer", "tokenizer_revision", "chat_template"


def card_of(
    model: str,
    source: ModelFlags,
    process: ProcessFlags,
    digest: str = "",
    weights: Path | None = None,
) -> ModelCard:
    """`digest` and `weights` are a node's. With a name of its own, it is nobody's copy."""
    folder = os.path.expanduser(model)
    on_hub = f"{model}@{source.revision}" if source.revision else model
    return ModelCard(
        names=tuple(process.served_model_name or [model]),
        is_named=bool(process.served_model_name),
        source=os.path.realpath(folder) if os.path.isdir(folder) else on_hub,
        digest=digest,
        weights=sample_weights(weights) if weights and not process.served_model_name else "",
    )


@dataclass(frozen=True)
class Packer:
    """A node's. It keeps no file in memory, since most routers never ask."""

    source: ModelFlags
    flags: list[str]
    template: str | None

    @classmethod
    def of_node(cls, source: ModelFlags, process: ProcessFlags, router_flags: str) -> "Packer":
        words = split(router_flags, "--router-flags")
        groups = ProcessFlags(), RouterFlags()
        router = with_flags(groups, words, "--router-flags")[1] if words else groups[1]
        _refuse_other_hosts(router, groups[1])
        if (template := router.chat_template) is not None:
            from ..text.tokenizer import read_template

            template = read_template(template)
        own = *without((source,), _PLACES), *only((process,), ["max_model_len"])
        return cls(source, [*as_arguments(*own), *words], template)

    def pack(self, checkpoint: Checkpoint) -> Bundle:
        folders = {_MODEL: checkpoint.folder}
        if checkpoint.tokenizer_folder != checkpoint.folder:
            folders[_TOKENIZER] = checkpoint.tokenizer_folder
        paths = {
            f"{part}/{path.relative_to(folder)}": path
            for part, folder in folders.items()
            for path in small_files(folder, with_code=self.source.trust_remote_code)
        }
        if (origin := self.source.generation_config) not in ("auto", "vllm"):
            files = ModelFiles(origin, download_dir=self.source.download_dir)
            paths[_GENERATION] = files.fetch(_GENERATION) / _GENERATION
        contents = {name: path.read_bytes() for name, path in paths.items()}
        if self.template is not None:
            contents[_TEMPLATE] = self.template.encode()
        return Bundle(self.flags, contents)


def unpacked(
    card: ModelCard, flags: list[str], folder: Path, process: ProcessFlags, router: RouterFlags
) -> tuple[str, RouterGroups]:
    """A bundle as a MODEL with its flags. Where the node set none, the router's own hold."""
    inherited = without((ModelFlags(), process, router), {*OF_ONE_MODEL, "max_model_len"})
    source, process, router = without(with_flags(inherited, flags, "its flags"), _PLACES)
    _refuse_other_hosts(router, inherited[2])
    if source.trust_remote_code and not router.trust_node_code:
        raise StartupError(
            "its node has --trust-remote-code, so the router needs --trust-node-code"
        )
    if (folder / _TOKENIZER).exists():
        source = replace(source, tokenizer=str(folder / _TOKENIZER))
    if (folder / _GENERATION).exists():
        source = replace(source, generation_config=str(folder))
    if (folder / _TEMPLATE).exists():
        router = replace(router, chat_template=str(folder / _TEMPLATE))
    process = replace(process, served_model_name=list(card.names))
    return str(folder / _MODEL), (source, process, router)


def _refuse_other_hosts(taught: RouterFlags, own: RouterFlags) -> None:
    if taught.allowed_media_domains != own.allowed_media_domains:
        raise StartupError("--router-flags: only a router may set its --allowed-media-domains")
