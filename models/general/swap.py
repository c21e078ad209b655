"""Moving a loaded transformers model onto a backend: its products become ours."""

from collections import defaultdict
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...checkpoint.config import ExpertsConfig, ModelShape
from ...kernels.backend import Activation, Experts
from ...kernels.quantized import Weight
from ...layers.linear import ALL, Part, Projection
from ...layers.loader import Target
from ...layers.packing import Packer
from .classes import linear_weight
from .likeness import (
    ATTENTION,
    GATED_MLP,
    as_experts,
    as_gated_mlp,
    as_rms_norm,
    is_rotary_attention,
)
from .modules import GatedMlp, Linear, Mixture, Product, RmsNorm, RotaryAttention, Siblings
from .parallel import Split
from .stand_in import StandIn, pieces_of
from .survey import Survey


class Swap:
    def __init__(self, network: Any, survey: Survey, shape: ModelShape, target: Target) -> None:
        self._target, self._survey, self._shape = target, survey, shape
        self._split = Split(network, survey, target.shard)
        ops = target.backend
        one = ops.pack(torch.ones(1, 1, dtype=target.dtype))
        self._like = ops.embed(one, torch.zeros(1, dtype=torch.int32, device=ops.device))
        self.projections: list[Projection] = []
        self.weight_bytes = 0
        self._packer = Packer(ops, target.dtype, target.shard)
        self._visit(network, "")
        self.weight_bytes += self._packer.nbytes
        network.to(ops.device)

    def _visit(self, module: nn.Module, prefix: str) -> None:
        self._keep(module)
        for names in self._linears(module, prefix):
            self._swap_linears(module, prefix, names)
        for name in [name for name, _ in module.named_children()]:
            child, path = module.get_submodule(name), prefix + name
            if ours := self._like_one_of_ours(child, path):
                setattr(module, name, ours)
            elif isinstance(child, PreTrainedModel) and not self._uses_any_of(path):
                setattr(module, name, None)  # a tower for images or sound
            else:
                self._visit(child, f"{path}.")

    def _like_one_of_ours(self, module: nn.Module, path: str) -> nn.Module | None:
        ops = self._target.backend
        if experts := as_experts(module, self._survey, path):
            return self._mixture(module, path, *experts)
        if self._attends_as_we_do(module, path):
            *qkv, out = ATTENTION
            products = (self._product(module, f"{path}.", names) for names in (qkv, [out]))
            return RotaryAttention(*products)
        if path not in self._survey.sole_input:
            return None
        if norm := as_rms_norm(module, self._survey.sole_input[path].shape):
            return RmsNorm(ops, *norm)
        *halves, down = GATED_MLP
        if (activation := as_gated_mlp(module)) and halves in self._linears(module, f"{path}."):
            gate_up = self._product(module, f"{path}.", halves)
            return GatedMlp(ops, gate_up, activation, self._product(module, f"{path}.", [down]))
        return None

    def _attends_as_we_do(self, module: nn.Module, path: str) -> bool:
        calls = [call for call in self._survey.attention if call.module == path]
        cached = self._shape.num_key_value_heads, self._shape.head_dim, self._shape.head_dim
        return bool(
            # One that a class loops over may do something else in each round.
            [(call.kv_heads, call.key_dim, call.value_dim) for call in calls] == [cached]
            and self._split.keeps_heads_apart([f"{path}.{name}" for name in ATTENTION])
            and is_rotary_attention(module, calls[0], self._survey)
        )

    def _uses_any_of(self, path: str) -> bool:
        return any(f"{name}.".startswith(f"{path}.") for name in self._survey.used)

    def _keep(self, module: nn.Module) -> None:
        """What stays the class's computes in the backend's dtype, which may be wider."""
        activations = self._like.dtype
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda _, __, rows: rows.to(activations))
        for name, own in module.named_parameters(recurse=False):
            follows = own.dtype == self._target.dtype and not isinstance(module, nn.Embedding)
            kept = own.to(activations if follows else own.dtype).contiguous()
            kept, size = (
                kept.held(self._like.device) if isinstance(kept, StandIn) else (kept, kept.nbytes)
            )
            setattr(module, name, nn.Parameter(kept, requires_grad=False))
            self.weight_bytes += size

    def _linears(self, module: nn.Module, prefix: str) -> list[list[str]]:
        """Its matrices, in groups that can run as one product."""
        groups = defaultdict[object, list[str]](list)
        for name, child in module.named_children():
            if (path := prefix + name) in self._survey.used and linear_weight(child) is not None:
                alone = self._split.exchanges(path) or path not in self._survey.sole_input
                groups[path if alone else self._survey.sole_input[path]].append(name)
        return list(groups.values())

    def _swap_linears(self, module: nn.Module, prefix: str, names: list[str]) -> None:
        product = self._product(module, prefix, names)
        siblings = Siblings(product)
        for index, (name, part) in enumerate(zip(names, product.projection.parts, strict=True)):
            own = partial(siblings.product, index) if len(names) > 1 else product
            setattr(module, name, Linear(own, part, self._like))

    def _product(self, module: nn.Module, prefix: str, names: list[str]) -> Product:
        shard, parts, pieces, biases = self._target.shard, [], list[Weight](), []
        for name in names:
            child: Any = module.get_submodule(name)
            whole = cast(Tensor, linear_weight(child))
            parts.append(part := self._split.part(prefix + name, *whole.shape))
            pieces += pieces_of(whole[part.rows])
            # Where the ranks' products are summed, only one may add the bias.
            adds = child.bias is not None and not (part.columns != ALL and shard.rank)
            biases.append((child.bias if adds else torch.zeros(len(whole)))[part.rows])
        bias = torch.cat(biases).to(self._target.dtype)
        self.projections.append(
            self._packer.projection(parts, pieces, bias if bias.any() else None)
        )
        return Product(self.projections[-1], shard, self._split.gathers(prefix + names[0]))

    def _mixture(
        self, module: Any, path: str, config: ExpertsConfig, activation: Activation
    ) -> Mixture:
        ops, shard = self._target.backend, self._target.shard
        own = shard.span(config.intermediate_size)

        def packed(name: str, halves: int, rows: slice, columns: slice) -> object:
            _, outputs, inputs = (every := getattr(module, name)).shape
            part = Part(f"{path}.{name}", outputs, inputs, rows, columns)
            return self._packer.experts(
                (part, [piece for half in one.chunk(halves) for piece in pieces_of(half[rows])])
                for one in every.unbind()
            )

        gate_up, down = packed("gate_up_proj", 2, own, ALL), packed("down_proj", 1, ALL, own)
        experts = Experts(gate_up, down, config.per_token, True, activation)
        return Mixture(ops, experts, config.count, shard)
