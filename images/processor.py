"""A checkpoint's image processor: transformers', in the form that needs only Pillow."""

import logging
from typing import TYPE_CHECKING, Any

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.general import transformers_config
from ..checkpoint.unmarked import unmarked
from ..common.errors import ImageError
from .lineages import LINEAGES, Processed, lineage_of

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)

_FILES = "preprocessor_config.json", "processor_config.json"


class ImageProcessor:
    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        self.lineage = lineage_of(transformers_config(checkpoint.raw_config))
        with unmarked(checkpoint.folder) as folder:
            self._processor = AutoImageProcessor.from_pretrained(
                folder, backend="pil", trust_remote_code=False
            )

    def __call__(self, picture: "Image", **options: Any) -> Processed:
        try:
            processed: Processed = self._processor(picture, **self.lineage.processing(), **options)
        except (ValueError, ZeroDivisionError) as error:  # as for one that is a thin line
            raise ImageError(f"the model's image processor refuses it: {error}") from None
        return processed


def open_processor(checkpoint: Checkpoint) -> ImageProcessor | None:
    """None if only its text is to be served, or can be."""
    raw = checkpoint.raw_config
    if checkpoint.options.language_model_only or not raw.get("vision_config"):
        return None
    if raw.get("model_type") not in LINEAGES or "ForCausalLM" in checkpoint.architecture:
        reason = f"batonkv does not know how {checkpoint.architecture} takes images"
    elif not any((checkpoint.folder / name).exists() for name in _FILES):
        reason = f"{checkpoint.folder} has no {_FILES[0]}"
    else:
        try:
            return ImageProcessor(checkpoint)
        except Exception as error:  # its files are read by other people's code
            reason = f"its image processor did not load: {' '.join(str(error).split())[:300]}"
    log.warning("only this model's text is served: %s", reason)
    return None
