"""Any other class of transformers', unchanged. Only texts of one length run together."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.general import transformers_config
from ...checkpoint.pooling import Pooling
from ...common.errors import StartupError
from ...kernels.device import upload
from ...layers.loader import Target
from ...layers.weights import stored_tensors
from ...protocol.pooling import Text
from .parts import Network, PoolingBlueprint, Room, pool, token_types


def general_blueprint(
    checkpoint: Checkpoint, pooling: Pooling, dummy: bool, why_not_tuned: str
) -> PoolingBlueprint:
    def refusal(reason: object) -> StartupError:
        reason = " ".join(str(reason).split())[:300]
        return StartupError(f"{checkpoint.architecture} cannot be served: {reason}")

    raw = checkpoint.raw_config
    if checkpoint.quantization or getattr(checkpoint.config, "own_code", False):
        raise refusal("only transformers' own classes pool, and only unquantised")
    auto = (
        transformers.AutoModelForSequenceClassification
        if pooling.labels
        else transformers.AutoModel
    )
    try:
        config = transformers_config(raw)
        with torch.device("meta"):
            kind = type(auto.from_config(config))  # type: ignore[no-untyped-call]
    except Exception as error:  # the class is other people's code
        raise refusal(error) from None
    if kind.main_input_name != "input_ids":
        raise refusal("it does not read text")

    def build(target: Target, room: Room) -> Network:
        if target.rounding:
            raise StartupError(f"--quantization needs the tuned tier, but {why_not_tuned}")
        try:
            network = (
                kind(config).to(target.dtype) if dummy else _load(checkpoint, kind, config, target)
            )
            general = General(network.eval().to(target.backend.device), pooling)
            general([Text([0, 0])])
        except (StartupError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise refusal(error) from None
        return general

    return PoolingBlueprint("general", build, why_not_tuned=why_not_tuned)


def _load(checkpoint: Checkpoint, kind: Any, config: Any, target: Target) -> Any:
    transformers.utils.logging.disable_progress_bar()
    network, report = kind.from_pretrained(
        None,
        state_dict=stored_tensors(checkpoint.folder),
        config=config,
        dtype=target.dtype,
        output_loading_info=True,
    )
    is_trunk = network.base_model is network  # whose own pooler is then never read
    for name in sorted(report["missing_keys"]):
        if not (is_trunk and name.startswith("pooler.")):
            raise StartupError(f"{checkpoint.folder} lacks the tensor {name}")
    return network.requires_grad_(False)


class General:
    def __init__(self, network: Any, pooling: Pooling) -> None:
        self._network, self._pooling, config = network, pooling, network.config
        self._takes_types = getattr(config, "type_vocab_size", 0) > 1
        config.use_cache = False
        if getattr(config, "pad_token_id", None) is None:  # or a classifier refuses any batch
            config.pad_token_id = -1

    def __call__(self, texts: Sequence[Text]) -> Tensor:
        by_length = defaultdict[int, list[int]](list)
        for index, text in enumerate(texts):
            by_length[len(text.tokens)].append(index)
        rows: dict[int, Tensor] = {}
        for group in by_length.values():
            rows |= zip(group, self._of_one_length([texts[i] for i in group]), strict=True)
        return torch.stack([rows[index] for index in range(len(texts))])

    def _of_one_length(self, texts: list[Text]) -> Tensor:
        device = self._network.device
        ids = upload([text.tokens for text in texts], torch.int64, device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if self._takes_types:
            inputs["token_type_ids"] = upload(list(map(token_types, texts)), torch.int64, device)
        output: Tensor = self._network(**inputs)[0]
        if self._pooling.labels:
            return output.float()
        return pool(output.flatten(0, 1), texts, self._pooling.modes)
