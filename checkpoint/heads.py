"""Heads that draft: their shape, and where a checkpoint keeps its own."""

from typing import NamedTuple

from msgspec.structs import asdict, replace

from ..common.errors import StartupError
from .checkpoint import Checkpoint
from .config import ModelConfig, ModelShape
from .hybrid import QWEN_HYBRIDS
from .latent import LATENT_ARCHITECTURES
from .layer_caches import Attended, LayerCache


class HeadShape(ModelShape, frozen=True):
    cache: Attended

    @classmethod
    def like(cls, shape: ModelShape) -> "HeadShape":
        """With one layer, which attends as the fullest of `shape`'s does, but to every token."""
        layers = (each for each in shape.layer_caches() if isinstance(each, Attended))
        fullest = max(layers, key=lambda layer: layer.head_values)
        sizes = {name: asdict(shape)[name] for name in ModelShape.__struct_fields__}
        return cls(**sizes | {"num_hidden_layers": 1}, cache=replace(fullest, window=None))

    def layer_caches(self) -> tuple[LayerCache, ...]:
        return (self.cache,)


class MtpNames(NamedTuple):
    block: str
    fuse: str  # the product before the block
    token_norm: str
    state_norm: str
    output_norm: str


_QWEN = MtpNames(
    "mtp.layers.0", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"
)


def mtp_names(checkpoint: Checkpoint, config: ModelShape) -> MtpNames:
    """Or why there are none, as far as its config says."""
    architecture = checkpoint.architecture
    if architecture not in ("Glm4MoeForCausalLM", *LATENT_ARCHITECTURES, *QWEN_HYBRIDS):
        raise StartupError(f"batonkv runs no multi-token head for {architecture}")
    check_tuned("mtp", config)
    if architecture in QWEN_HYBRIDS:
        return _QWEN
    if not getattr(config, "draft_layers", 0):
        raise StartupError("the checkpoint has no multi-token head: num_nextn_predict_layers is 0")
    n = f"model.layers.{config.num_hidden_layers}"
    return MtpNames(n, f"{n}.eh_proj", f"{n}.enorm", f"{n}.hnorm", f"{n}.shared_head.norm")


def check_tuned(method: str, config: ModelShape) -> None:
    if not isinstance(config, ModelConfig):
        raise StartupError(f"the method {method} needs a model that the tuned tier serves")
