"""A checkpoint's vision tower and projector: transformers' classes, without the text model."""

import json
import re
from collections.abc import Mapping
from copy import deepcopy
from hashlib import sha256
from io import BytesIO
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from ..checkpoint.checkpoint import Checkpoint
from ..common.errors import ImageError
from ..images.files import decoded
from ..images.processor import ImageProcessor
from ..layers.weights import StoredTensors, sampled_digest

_PARTS = r"(^|\.)(vision_model|connector|vision_tower|multi_modal_projector|visual|embed_vision)\."
_LARGE_IMAGE = 2048, 2048
_PROCESSOR_FILES = "*processor_config.json"


class Tower:
    def __init__(
        self,
        checkpoint: Checkpoint,
        processor: ImageProcessor,
        dtype: torch.dtype,
        device: torch.device,
        dummy: bool = False,
    ) -> None:
        """A `ValueError` says why it cannot be loaded."""
        self._processor, self._dtype, self._device = processor, dtype, device
        kind, config = getattr(transformers, checkpoint.architecture), processor.lineage.config
        tensors = {} if dummy else _own(StoredTensors(checkpoint.folder))
        with torch.random.fork_rng([]):
            torch.manual_seed(0)  # dummy weights are the same in every process
            network, missing = _load(kind, _without_text(config), tensors, dtype)
        if missing and not dummy:
            raise ValueError(f"{checkpoint.folder} lacks the tensor {min(missing)}, or its shape")
        self._network = network.model.to(device).eval()
        self.weight_bytes = sum(weight.nbytes for weight in self._network.parameters())
        self.digest = _digest(checkpoint, tensors)

    @torch.inference_mode()
    def __call__(self, file: bytes) -> Tensor:
        """[row, depth, hidden], on the host."""
        processed = self._processor(decoded(file), return_tensors="pt")
        names = filter(processed.__contains__, self._processor.lineage.tower_inputs)
        inputs = {name: processed[name].to(self._device) for name in names}
        if not (pixels := inputs["pixel_values"]).numel():
            raise ImageError("the model's image processor leaves nothing of it")
        inputs["pixel_values"] = pixels.to(self._dtype)
        output = self._network.get_image_features(**inputs, return_dict=True)
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack(list(map(_rows, layers)), dim=1).cpu()

    def working_bytes(self) -> int:
        """What a large image takes of a GPU's memory, while it is in the tower."""
        Image.new("RGB", _LARGE_IMAGE).save(file := BytesIO(), "PNG")
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._device)
        before = torch.cuda.memory_reserved(self._device)
        self(file.getvalue())
        return torch.cuda.max_memory_reserved(self._device) - before


def _rows(features: Tensor | list[Tensor]) -> Tensor:
    """Classes give them whole, by image or by tile."""
    return (features if isinstance(features, Tensor) else torch.cat(features)).flatten(0, -2)


def _own(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    own = {name: tensors[name] for name in tensors if re.search(_PARTS, name)}
    for name, tensor in own.items():
        if tensor.ndim > 1 and tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(f"its tensor {name} is quantised")
    return own


def _without_text(whole: Any) -> Any:
    """The same class, around a text model that has no layers and no words."""
    config = deepcopy(whole)
    text = config.text_config
    for each in config, text:
        vars(each).pop("quantization_config", None)
    text.num_hidden_layers, text.vocab_size, text.hidden_size_per_layer_input = 0, 1, 0
    text.pad_token_id = config.audio_config = None
    return config


def _load(
    kind: Any, config: Any, tensors: dict[str, Tensor], dtype: torch.dtype
) -> tuple[Any, list[str]]:
    """With the tower's tensors that it did not find."""
    logs = transformers.utils.logging
    verbosity = logs.get_verbosity()
    logs.disable_progress_bar()
    logs.set_verbosity_error()  # it would report the text model as missing
    try:
        network, report = kind.from_pretrained(
            None,
            state_dict=tensors,
            config=config,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    finally:
        logs.set_verbosity(verbosity)
    unloaded = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    return network, [name for name in unloaded if re.search(_PARTS, name)]


def _digest(checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> str:
    """Of all that decides an image's rows, and that a fingerprint may not cover."""
    paths = sorted(checkpoint.folder.glob(_PROCESSOR_FILES))
    settings = [
        checkpoint.raw_config["vision_config"],
        *(json.loads(p.read_bytes()) for p in paths),
    ]
    digest = sha256(json.dumps(settings, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(sampled_digest(tensors[name]))
    return digest.hexdigest()[:16]
