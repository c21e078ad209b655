"""Whether ranks can share a quantised model, from its config alone."""

from collections.abc import Sequence
from itertools import product

from ..common.errors import StartupError
from .config import ModelConfig, ModelShape
from .latent import LatentConfig
from .schemes import SMALLEST_GROUP, Scheme


def check_split(
    config: ModelShape, schemes: Sequence[Scheme], ranks: int, whole_experts: bool = False
) -> None:
    """Ranks share the inputs of some matrices, and a group can be cut only at some of them."""
    if not isinstance(config, ModelConfig):  # a class's widths are known once it has loaded
        return
    value_dim = config.latent.v_head_dim if isinstance(config, LatentConfig) else config.head_dim
    widths, experts = [config.num_attention_heads * value_dim], config.experts
    if experts and not whole_experts:
        widths.append(experts.intermediate_size)
    if not experts or len(experts.layers) < config.num_hidden_layers:
        widths.append(config.intermediate_size)
    for scheme, width in product(schemes if ranks > 1 else (), widths):
        refusal = f"--tensor-parallel-size {ranks} cannot split"
        if scheme.reordered and experts and not whole_experts:
            raise StartupError(f"{refusal} experts whose inputs are reordered (desc_act)")
        if scheme.group and width > scheme.group and width % (ranks * SMALLEST_GROUP):
            raise StartupError(
                f"{refusal} {width} inputs of {scheme}: "
                f"each rank needs a multiple of {SMALLEST_GROUP}"
            )
