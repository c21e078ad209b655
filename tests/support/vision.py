"""A tiny random model of each vision lineage, and what transformers makes of it and an image."""

import base64
import functools
import sys
from dataclasses import dataclass, field
from importlib import import_module
from io import BytesIO
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from support.hybrids import DELTA_RULE, with_long_memory
from support.models import NEAR_TIE, TINY_VOCAB, save_byte_tokenizer

_WORDS = [
    *("<image>", "<start>", "<end>", "<video>", "<audio>", "[IMG_BREAK]", "[IMG_END]"),
    *("<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<|video|>"),
]
IMAGE, START, END, VIDEO, AUDIO = range(TINY_VOCAB, TINY_VOCAB + 5)
_NAMED = {"image_token": "<image>", "boi_token": "<start>", "eoi_token": "<end>"}
_SOUND = "audio_token", "boa_token", "eoa_token"
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}"
    "{% if m.content is string %} {{ m.content }}{% else %}"
    "{{ ' ' if m.content[0].type == 'text' }}"  # as SmolVLM's, it tells a part from its marker
    "{% for p in m.content %}{{ p.text if p.type == 'text' else 'MARKER' }}{% endfor %}"
    "{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
)

_TEXT = {"vocab_size": TINY_VOCAB + len(_WORDS), "hidden_size": 64, "intermediate_size": 96}
_TEXT |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
_TEXT |= {"head_dim": 16, "max_position_embeddings": 2048, "pad_token_id": 0, "eos_token_id": 2}
_TEXT |= {"bos_token_id": 1}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 21}
_VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
_VIT |= {"num_attention_heads": 2, "patch_size": 4}
_QWEN_VIT = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_VIT |= {"patch_size": 4, "out_hidden_size": 64}
_QWEN3_VIT = _QWEN_VIT | {"num_position_embeddings": 16}
_QWEN_IDS = {"vision_start_token_id": START, "vision_end_token_id": END, "video_token_id": VIDEO}
_GEMMA_IDS = {"boi_token_id": START, "eoi_token_id": END}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_HYBRID = DELTA_RULE | {"layer_types": ["linear_attention", "full_attention"]}


@dataclass(frozen=True)
class Recipe:
    model_type: str
    text: dict
    vision: dict
    image_processor: tuple[str, dict]
    processor: tuple[str, dict]  # as folder.Class in transformers' models
    whole: dict = field(default_factory=dict)
    marker: str = "<image>"


def _smolvlm(model_type, name):
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    return Recipe(
        *(model_type, {"model_type": "llama"}, _VIT | {"image_size": 16}),
        (f"{name}ImageProcessorPil", sizes),
        (f"{model_type}.{name}Processor", {"image_seq_len": 4}),
        {"scale_factor": 2, "pad_token_id": 0},
    )


def _qwen(model_type, processor, vision, sections=(4, 2, 2), **text):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}
    rope |= {"partial_rotary_factor": sum(sections) / 8}
    sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1600}}
    return Recipe(
        *(model_type, text | {"rope_parameters": rope}, vision),
        ("Qwen2VLImageProcessorPil", sizes),
        *((processor, {}), _QWEN_IDS, "<start><image><end>"),
    )


def _gemma4(**text):
    tower = _VIT | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 128}
    return Recipe(
        *("gemma4", _WINDOWS | text, tower | {"pooling_kernel_size": 2}),
        (
            "Gemma4ImageProcessorPil",
            {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
        ),
        ("gemma4.Gemma4Processor", {}),
        _GEMMA_IDS | {"video_token_id": VIDEO, "audio_token_id": AUDIO, "audio_config": None},
    )


_QWEN3, _DEEP = "qwen3_vl.Qwen3VLProcessor", _QWEN3_VIT | {"deepstack_visual_indexes": [0]}
_LATENT = {"model_type": "mistral4", "kv_lora_rank": 32, "q_lora_rank": 32, "v_head_dim": 16}
_LATENT |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "num_key_value_heads": 4}
_LATENT |= {"n_routed_experts": 6, "moe_intermediate_size": 32}
_PIXTRAL_TOKENS = {"patch_size": 4, "image_token": "<image>"}
RECIPES = {
    "idefics3": _smolvlm("idefics3", "Idefics3"),
    "smolvlm": _smolvlm("smolvlm", "SmolVLM"),
    "llava": Recipe(
        *("llava", {"model_type": "llama"}, _VIT | {"image_size": 16}),
        ("CLIPImageProcessorPil", {"size": {"shortest_edge": 16}, "crop_size": 16}),
        (
            "llava.LlavaProcessor",
            {"patch_size": 4, "num_additional_image_tokens": 1}
            | {"vision_feature_select_strategy": "default"},
        ),
    ),
    "mistral3": Recipe(
        *("mistral3", {"model_type": "mistral"}, _VIT | {"image_size": 40, "head_dim": 8}),
        ("PixtralImageProcessorPil", {"size": {"longest_edge": 40}, "patch_size": 4}),
        ("pixtral.PixtralProcessor", _PIXTRAL_TOKENS | {"spatial_merge_size": 2}),
    ),
    "mistral4": Recipe(
        *("mistral3", _LATENT, _VIT | {"image_size": 40, "head_dim": 8}),
        ("PixtralImageProcessorPil", {"size": {"longest_edge": 40}, "patch_size": 4}),
        ("pixtral.PixtralProcessor", _PIXTRAL_TOKENS | {"spatial_merge_size": 2}),
    ),
    "pixtral": Recipe(
        *("llava", {"model_type": "mistral"}),
        _VIT | {"model_type": "pixtral", "image_size": 24, "head_dim": 8},
        ("PixtralImageProcessorPil", {"size": {"longest_edge": 24}, "patch_size": 4}),
        ("pixtral.PixtralProcessor", _PIXTRAL_TOKENS),
        {"vision_feature_select_strategy": "full", "vision_feature_layer": -1},
    ),
    "gemma3": Recipe(
        *("gemma3", _WINDOWS | {"query_pre_attn_scalar": 16}, _VIT | {"image_size": 32}),
        ("Gemma3ImageProcessorPil", {"size": {"height": 32, "width": 32}}),
        ("gemma3.Gemma3Processor", {"image_seq_length": 16}),
        *(_GEMMA_IDS | {"mm_tokens_per_image": 16}, "<start>"),
    ),
    # As the large ones: images attend both ways, and layers differ in their heads.
    "gemma4": _gemma4(
        use_bidirectional_attention="vision",
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        per_layer_config={1: {"head_dim": 32, "num_key_value_heads": 1}},
    ),
    # As the small ones: embeddings for each layer, and layers that use another's KV.
    "gemma4_small": _gemma4(
        num_hidden_layers=4,
        layer_types=_WINDOWS["layer_types"] * 2,
        num_kv_shared_layers=2,
        hidden_size_per_layer_input=8,
        vocab_size_per_layer_input=_TEXT["vocab_size"],
        per_layer_config={i: {"head_dim": 32} for i in (1, 3)},
    ),
    "qwen2_vl": _qwen(
        "qwen2_vl", "qwen2_vl.Qwen2VLProcessor", _QWEN_VIT | {"embed_dim": 16, "hidden_size": 64}
    ),
    "qwen2_5_vl": _qwen(
        "qwen2_5_vl",
        "qwen2_5_vl.Qwen2_5_VLProcessor",
        _QWEN_VIT | {"window_size": 16, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": _qwen("qwen3_vl", _QWEN3, _DEEP),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", _QWEN3, _DEEP, **_EXPERTS),
    "qwen3_5": _qwen("qwen3_5", _QWEN3, _QWEN3_VIT, (2, 1, 1), **_HYBRID),
    "qwen3_5_moe": _qwen("qwen3_5_moe", _QWEN3, _QWEN3_VIT, (4, 2, 2), **_HYBRID, **_EXPERTS),
}


def save_vision_model(folder, name, **text):
    recipe = RECIPES[name]
    config = AutoConfig.for_model(
        recipe.model_type,
        text_config=_TEXT | recipe.text | text,
        vision_config=dict(recipe.vision),
        image_token_id=IMAGE,
        **recipe.whole,
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for weight in model.parameters():  # as they start, a wrong image would hardly show
        spread = 0.1 if weight.ndim < 2 else weight[0].numel() ** -0.5
        weight.data += spread * torch.randn_like(weight)
    model.save_pretrained(folder)
    if DELTA_RULE.keys() <= recipe.text.keys():
        with_long_memory(folder)
    save_byte_tokenizer(folder)
    tokenizer = transformers.TokenizersBackend.from_pretrained(folder)
    tokenizer.add_tokens(_WORDS, special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("MARKER", recipe.marker)
    tokenizer.save_pretrained(folder)
    kind, settings = recipe.image_processor
    getattr(transformers, kind)(**settings).save_pretrained(folder)
    return folder


class Reference:
    """transformers' processor and model, in float32."""

    def __init__(self, folder, name=None):
        self.processor = _processor(folder, RECIPES[name]) if name else _own_processor(folder)
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

    def inputs(self, messages):
        """`messages` are OpenAI's, with data URLs."""
        pictures, turns = [], []
        for message in messages:
            parts = content = message["content"]
            if isinstance(content, list):
                urls = [part["image_url"]["url"] for part in content if "image_url" in part]
                pictures += [Image.open(BytesIO(base64.b64decode(u.split(",")[1]))) for u in urls]
                parts = [{"type": "image"} if "image_url" in part else part for part in content]
            turns.append(message | {"content": parts})
        text = self.processor.tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True
        )
        return self.processor(text=[text], images=[pictures], return_tensors="pt")

    @torch.inference_mode()
    def logprobs(self, messages, prompt, output):
        """[len(output), vocab], once it is sure that the prompt is the processor's."""
        inputs = dict(self.inputs(messages))
        assert inputs["input_ids"][0].tolist() == prompt
        del inputs["attention_mask"]
        more = torch.tensor([output[:-1]], dtype=torch.int64)
        for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], more * (name == "input_ids")], dim=1)
        return self.model(**inputs).logits[0, -len(output) :].log_softmax(-1)

    def assert_greedy(self, messages, prompt, output):
        scores = self.logprobs(messages, prompt, output)
        behind = scores.amax(-1) - scores[range(len(output)), output]
        assert behind.max() <= NEAR_TIE, f"got {output}, best are {scores.argmax(-1).tolist()}"


def _own_processor(folder):
    return transformers.AutoProcessor.from_pretrained(folder)


def _processor(folder, recipe):
    """Without its parts for video and sound, which need torchvision."""
    path, settings = recipe.processor
    package, name = path.split(".")
    models = "transformers.models.pixtral.image_processing"  # that one imports torchvision
    sys.modules.setdefault(f"{models}_pixtral", import_module(f"{models}_pil_pixtral"))
    module = import_module(f"transformers.models.{package}.processing_{package}")
    kind = getattr(module, name)
    named = _NAMED | {"video_token": "<video>"} | dict.fromkeys(_SOUND, "<audio>")
    parts = dict.fromkeys(kind.get_attributes(), mock.NonCallableMock(spec=[])) | {
        "tokenizer": AutoTokenizer.from_pretrained(
            folder, extra_special_tokens=named, pad_token="<|endoftext|>"
        ),
        "image_processor": getattr(transformers, recipe.image_processor[0]).from_pretrained(folder),
    }
    with (
        mock.patch.object(kind, "check_argument_for_proper_class"),
        mock.patch.object(module, "num2words", str, create=True),
    ):
        return kind(**parts, **settings)


@functools.cache
def noise(seed, size=(37, 26)):
    pixels = np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def file_of(picture, kind="PNG", **options):
    picture.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def data_url(file):
    file = file if isinstance(file, bytes) else file_of(file)
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def asked(*parts, role="user"):
    """A turn of texts, pictures, files and URLs."""

    def part_of(given):
        if isinstance(given, str) and not given.startswith(("data:", "http", "file:")):
            return {"type": "text", "text": given}
        url = given if isinstance(given, str) else data_url(given)
        return {"type": "image_url", "image_url": {"url": url}}

    return {"role": role, "content": list(map(part_of, parts))}
