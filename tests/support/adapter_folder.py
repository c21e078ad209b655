"""A folder of many adapters. They share a few shapes, so that peft loads the model only once."""

import shutil

import torch
from peft import PeftModel, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from .adapters import save_adapter
from .models import NEAR_TIE

WEIGHTS = "adapter_model.safetensors"
# Each leaves values in its slot where the next has none.
SHAPES = [
    {"r": 8},
    {"r": 2},
    {"r": 8, "target_modules": ["v_proj", "down_proj", "lm_head"]},
    {"r": 4, "rank_pattern": {"v_proj": 7}, "use_rslora": True},
]


class ManyAdapters:
    def __init__(self, model, root, count, shapes=SHAPES):
        self.folder, self.names = root / "adapters", [f"a{index}" for index in range(count)]
        self._shapes, self._peft, self._shape_of = [], None, {}
        for index, options in enumerate(shapes):
            self._shapes.append(save_adapter(model, root / f"shape {index}", **options))
        base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self._peft = PeftModel.from_pretrained(base, self._shapes[0], "0")
        for index, shape in list(enumerate(self._shapes))[1:]:
            self._peft.load_adapter(shape, str(index))
        for index, name in enumerate(self.names):
            self.write(name, seed=index)

    def write(self, name, seed, change=lambda tensors: None):
        self._shape_of[name] = shape = seed % len(self._shapes)
        shutil.copytree(self._shapes[shape], self.folder / name, dirs_exist_ok=True)
        tensors, generator = load_file(self._shapes[shape] / WEIGHTS), torch.manual_seed(seed)
        tensors = {
            k: torch.randn(t.shape, generator=generator) * t.std() for k, t in tensors.items()
        }
        change(tensors)
        save_file(tensors, self.folder / name / WEIGHTS)
        return self.folder / name

    def logprobs(self, name, prompt, output):
        shape = str(self._shape_of[name])
        set_peft_model_state_dict(self._peft, load_file(self.folder / name / WEIGHTS), shape)
        self._peft.set_adapter(shape)
        with torch.inference_mode():
            logits = self._peft.eval()(torch.tensor([[*prompt, *output[:-1]]])).logits
        return logits[0, -len(output) :].log_softmax(-1)

    def assert_greedy(self, name, prompt, output):
        scores = self.logprobs(name, prompt, output)
        assert (scores.amax(-1) - scores[range(len(output)), output]).max() <= NEAR_TIE, name
