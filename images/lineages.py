"""How each lineage of vision models writes an image into its prompt.

transformers' own classes for this need torch or torchvision, which a router lacks. Its image
processors need neither, and their output decides the counts here.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

Processed = Mapping[str, Any]  # by an image processor, from one image
Spell = Callable[[int], str]  # a token's text
BothWays = Literal["nowhere", "in windows", "everywhere"]


class Lineage:
    tower_inputs: tuple[str, ...] = ("pixel_values",)
    both_ways: BothWays = "nowhere"  # the layers in which an image's tokens see the later ones
    depth = 1  # how many of the first layers take in a row of the tower's

    def __init__(self, config: Any) -> None:
        """`config` is transformers', of the whole model."""
        self.config, self.vision = config, config.vision_config
        self.token: int = config.image_token_id  # stands for one of the tower's rows
        self.placeholder = self.token  # what a chat template writes for an image

    def processing(self) -> dict[str, Any]:
        """Arguments for the image processor."""
        return {}

    def frame(self, spell: Spell) -> tuple[str, str]:
        """What a chat template writes before and after the placeholder."""
        return "", ""

    def text(self, processed: Processed, spell: Spell) -> str:
        """What takes the placeholder's place."""
        raise NotImplementedError

    def grid(self, processed: Processed) -> tuple[int, int] | None:
        return None


class SmolVlm(Lineage):
    """Tiles, row by row, and then the whole image as one more."""

    tower_inputs = "pixel_values", "pixel_attention_mask"

    def processing(self) -> dict[str, Any]:
        return {"return_row_col_info": True}

    def text(self, processed: Processed, spell: Spell) -> str:
        side = self.vision.image_size // self.vision.patch_size // self.config.scale_factor
        edge, tile = "<fake_token_around_image>", spell(self.token) * side**2
        rows, columns = (range(1, processed[axis][0][0] + 1) for axis in ("rows", "cols"))
        lines = ["".join(f"{edge}<row_{r}_col_{c}>{tile}" for c in columns) + "\n" for r in rows]
        return "".join(lines) + "\n" * bool(lines) + f"{edge}<global-img>{tile}{edge}"


class Llava(Lineage):
    def text(self, processed: Processed, spell: Spell) -> str:
        rows, columns = (
            n // self.vision.patch_size for n in processed["pixel_values"][0].shape[1:]
        )
        summary = self.vision.model_type.startswith("clip")  # a row before the patches'
        dropped = self.config.vision_feature_select_strategy == "default"
        return spell(self.token) * int(rows * columns + summary - dropped)


class Pixtral(Lineage):
    """Mistral 3's tower. A token of text ends each row."""

    tower_inputs = "pixel_values", "image_sizes"

    def processing(self) -> dict[str, Any]:
        merged = getattr(self.config, "spatial_merge_size", 1)
        return {"patch_size": self.vision.patch_size * merged}

    def text(self, processed: Processed, spell: Spell) -> str:
        rows, columns = (n // self.processing()["patch_size"] for n in processed["image_sizes"][0])
        return "[IMG_BREAK]".join([spell(self.token) * columns] * rows) + "[IMG_END]"


class Gemma3(Lineage):
    both_ways = "everywhere"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.placeholder = config.boi_token_id

    def processing(self) -> dict[str, Any]:
        return {"do_pan_and_scan": False}

    def text(self, processed: Processed, spell: Spell) -> str:
        rows = spell(self.token) * self.config.mm_tokens_per_image
        return f"\n\n{spell(self.config.boi_token_id)}{rows}{spell(self.config.eoi_token_id)}\n\n"


class Gemma4(Lineage):
    tower_inputs = "pixel_values", "image_position_ids"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if config.text_config.use_bidirectional_attention == "vision":
            self.both_ways = "in windows"

    def text(self, processed: Processed, spell: Spell) -> str:
        rows = spell(self.token) * int(processed["num_soft_tokens_per_image"][0])
        return f"{spell(self.config.boi_token_id)}{rows}{spell(self.config.eoi_token_id)}"


class Qwen(Lineage):
    """An image's tokens turn by their row and column."""

    tower_inputs = "pixel_values", "image_grid_thw"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.depth += len(getattr(self.vision, "deepstack_visual_indexes", ()))

    def frame(self, spell: Spell) -> tuple[str, str]:
        return spell(self.config.vision_start_token_id), spell(self.config.vision_end_token_id)

    def text(self, processed: Processed, spell: Spell) -> str:
        rows, columns = self.grid(processed)
        return spell(self.token) * (rows * columns)

    def grid(self, processed: Processed) -> tuple[int, int]:
        _, rows, columns = processed["image_grid_thw"][0] // self.vision.spatial_merge_size
        return int(rows), int(columns)


LINEAGES: dict[str, type[Lineage]] = {
    **dict.fromkeys(["idefics3", "smolvlm"], SmolVlm),
    "llava": Llava,
    "mistral3": Pixtral,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"], Qwen),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"], Qwen),
}


def lineage_of(config: Any) -> Lineage:
    is_pixtral = config.vision_config.model_type == "pixtral"  # its first release is a LLaVA
    return (Pixtral if is_pixtral else LINEAGES[config.model_type])(config)
