"""The Python names that the docs or an `__all__` offer."""

import inspect

from batonkv import engine
from batonkv.protocol.errors import RequestError, StartupError

from .checkpoints import save_checkpoint

_LLM_ARGUMENTS = {
    "revision": "main",
    "chat_template": "{{ messages }}",
    "seed": 1,
    "dtype": "float",
    "device": "cpu",
    "kernels": "reference",
    "load_format": "auto",
    "threads": 1,
    "max_model_len": 64,
    "block_size": 8,
    "num_blocks": 32,
    "overlap": False,
    "gpu_memory_utilization": 0.5,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,
    "enable_prefix_caching": True,
    "enforce_eager": True,
    "speculative_tokens": 0,
    "trust_remote_code": False,
    "tensor_parallel_size": 1,
}


def observe(folder):
    surface = {"batonkv.engine": set(engine.__all__)}
    for name in engine.__all__:
        offered = getattr(engine, name)
        surface[name] = set(_signature(offered))
        for method, function in vars(offered).items():
            if inspect.isfunction(function) and not method.startswith("_"):
                surface[f"{name}.{method}"] = set(_signature(function))

    model = save_checkpoint(folder / "offline", "llama")
    llm = engine.LLM(model, **_LLM_ARGUMENTS)
    params = engine.SamplingParams(temperature=0, max_tokens=2, logprobs=1, prompt_logprobs=1)
    [result] = llm.generate("Hi", params, use_tqdm=False)
    [output] = result.outputs
    [score] = output.logprobs[0].values()
    for part in result, output, score:
        surface[type(part).__name__] = {name for name in dir(part) if not name.startswith("_")}
    surface["errors"] = {
        *_raised(StartupError, lambda: engine.LLM(model, no_such_argument=1)),
        *_raised(RequestError, lambda: llm.generate("Hi", engine.SamplingParams(top_p=7))),
    }
    return surface


def _signature(function):
    """With `**keywords`, a call shows which it takes, since any may move in or out of those."""
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        parameters = [each for each in parameters if each.kind is not each.KEYWORD_ONLY]
    for place, parameter in enumerate(parameters):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{parameter.name} is argument {place}"
        if parameter.default is not parameter.empty:
            yield f"{parameter.name} defaults to {parameter.default!r}"


def _raised(kind, action):
    try:
        action()
    except kind as error:
        return [f"{kind.__name__} is raised", *(f"{kind.__name__}.{name}" for name in vars(error))]
    return []
