"""LoRA adapters made by peft, and what peft says they should produce."""

import functools

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM


def _fresh(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def save_adapter(model, folder, seed=0, save_embedding_layers=False, **options):
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options
    adapted = get_peft_model(_fresh(model), LoraConfig(task_type="CAUSAL_LM", **options))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:  # it starts as zeros
            parameter.data.normal_(std=0.2)
        elif "modules_to_save" in name:  # as a copy of the model's
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return folder


@functools.cache
def peft_reference(adapter):
    """In place of `reference_logprobs`."""
    load = functools.cache(lambda model: PeftModel.from_pretrained(_fresh(model), adapter).eval())

    def logprobs(model, prompt, output):
        adapted, tokens = load(model), torch.tensor([[*prompt, *output[:-1]]])
        with torch.inference_mode():
            return adapted(tokens).logits[0, -len(output) :].log_softmax(-1)

    return logprobs
