"""The engine's GPU path on tensors that have a device and a shape, but no values.

It catches a host tensor among device ones, and whatever would make the thread that queues steps
wait for the device. It proves nothing about CUDA itself: streams, events and graphs are stand-ins.
"""

import contextlib
from collections import Counter
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.common.errors import StartupError
from batonkv.engine import engine
from batonkv.engine.execution import capture, runner
from batonkv.engine.settings import EngineSettings
from batonkv.kernels import low_rank_choice
from batonkv.kernels.backend import Experts
from batonkv.kernels.choice import choose_backend
from batonkv.layers.weights import RandomWeights
from batonkv.protocol.generation import Sampling
from batonkv.scheduling.step import PENDING, Chunk, Sampled, SampleRequest, Scoring, Step
from support.devices import ON_GPU
from support.families import save_family
from support.forms import FORMS
from support.lineages import save_lineage

decode = pytest.importorskip("batonkv.kernels.gpu.decode", reason="Triton is for Linux only")
tuning = pytest.importorskip("batonkv.kernels.gpu.tuning")
pytestmark = pytest.mark.skipif(ON_GPU, reason="there is a real GPU to run these paths on")

DEVICE, GIB = torch.device("lazy", 0), 2**30  # a build without CUDA cannot index "cuda" tensors


class FakeGpu(TorchFunctionMode):
    """Enforces the rules of each thread. The runner's threads run inline, under their names."""

    def __init__(self):
        super().__init__()
        self.thread, self.on_side_stream, self.capturing = "main", False, False
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "pin_memory":
            copy = torch.empty(args[0].shape, dtype=args[0].dtype)
            copy.pinned = True
            return copy
        result = function(*args, **kwargs)
        if self.thread == "compute" or self.capturing:
            self._check_queued(name, args, kwargs, result)
        return result

    def _check_queued(self, name, args, kwargs, result):
        tensors = [t for t in torch.utils._pytree.tree_leaves((args, result)) if torch.is_tensor(t)]
        on_host = [tensor for tensor in tensors if tensor.is_cpu]
        if len(on_host) == len(tensors):
            return
        assert name not in ("tensor", "as_tensor", "new_tensor"), "this upload waits for a step"
        if on_host:
            assert name in ("to", "copy_"), f"{name} mixes host and device tensors"
            assert kwargs.get("non_blocking"), "this copy waits for a step"
            assert all(hasattr(t, "pinned") for t in on_host), "a pageable copy waits for a step"
            assert not self.capturing, "a graph would keep the address of a host buffer"
            self.counts["uploads"] += 1

    def launcher(self, kernel, grid):
        def launch(*args, **kwargs):
            assert all(size > 0 for size in grid)
            assert not any(torch.is_tensor(a) and a.is_cpu for a in (*args, *kwargs.values()))
            self.counts[kernel.fn.__name__] += 1

        return launch

    def executor(self, workers, name, *initializer):
        def submit(function, *args):
            future = Future()
            with self.setting("thread", name):
                future.set_result(function(*args))
            return future

        return SimpleNamespace(submit=submit)

    def read(self, tensor):
        assert self.thread == "results" and self.on_side_stream, "this read waits for a step"
        return np.zeros(tensor.shape, int).tolist()

    def wait(self):
        assert self.thread != "compute", "the thread that queues steps waits for the device"

    @contextlib.contextmanager
    def setting(self, name, value):
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    @contextlib.contextmanager
    def graph(self, graph, **options):
        """As in torch, the capture's stream stays current if the capture fails."""
        before, self.on_side_stream = self.on_side_stream, True
        with self.setting("capturing", True):
            yield
        self.on_side_stream = before

    def cuda_functions(self):
        def nothing(*args):
            pass

        event = SimpleNamespace(record=nothing, synchronize=self.wait, elapsed_time=lambda end: 2.0)
        chip = SimpleNamespace(multi_processor_count=132, shared_memory_per_block_optin=227 * 1024)
        graph = SimpleNamespace(replay=lambda: self.counts.update(["replays"]))
        unobserved = (
            "set_device current_stream empty_cache reset_peak_memory_stats graph_pool_handle"
        )
        return dict.fromkeys(unobserved.split(), nothing) | {
            "Event": lambda **options: event,
            "Stream": lambda device: object(),
            "stream": lambda stream: self.setting("on_side_stream", True),
            "synchronize": lambda device=None: self.wait(),
            "CUDAGraph": lambda: graph,
            "graph": self.graph,
            "get_device_properties": lambda device: chip,
            "get_device_capability": lambda device: (9, 0),
            "mem_get_info": lambda device: (63 * GIB, 80 * GIB),
            "memory_reserved": lambda device: 16 * GIB,
            "max_memory_reserved": lambda device: 19 * GIB,
        }


@pytest.fixture
def gpu(monkeypatch):
    gpu = FakeGpu()
    for name, function in gpu.cuda_functions().items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(type(decode._decode), "__getitem__", lambda *args: gpu.launcher(*args))
    monkeypatch.setattr(FakeTensor, "tolist", lambda tensor: gpu.read(tensor))
    monkeypatch.setattr(runner, "ThreadPoolExecutor", gpu.executor)
    monkeypatch.setattr(engine, "choose_device", lambda settings: (DEVICE, 0.9))
    # These need values.
    monkeypatch.setattr(engine, "check_kernels", lambda *args, **kwargs: None)
    monkeypatch.setattr(tuning, "is_faster", lambda *args: True)
    monkeypatch.setattr(capture, "compare", lambda *args: None)
    monkeypatch.setattr(RandomWeights, "take", lambda self, name, *shape: torch.empty(shape))
    with FakeTensorMode(), gpu:
        yield gpu


def load(model, **settings):
    settings = EngineSettings(load_format="dummy", max_num_seqs=4, **settings)
    return engine.load_engine(Checkpoint.open(model), settings)


def draw(**sampling):
    return SampleRequest(
        Sampling(max_tokens=9, seed=1, **sampling),
        choice=0,
        position=1,
        history=[3, 4],
        prompt_len=1,
    )


@pytest.fixture(scope="module", params=["llama3", "gemma3", "qwen3-moe"])
def family(request, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp(request.param), request.param)


def test_steps_are_queued_without_waiting_and_small_ones_are_replayed(family, gpu):
    loaded = load(family)
    assert (loaded.kernels, loaded.fell_back, loaded.pool.device) == ("triton", False, DEVICE)
    assert loaded.pool.nbytes == pytest.approx((72 - 19 - 1) * GIB)
    draws = [
        draw(temperature=0),
        draw(top_k=5, top_p=0.9, min_p=0.1, logprobs=3),
        draw(repetition_penalty=1.2, frequency_penalty=0.5, logit_bias={7: 2.0}),
    ]
    prompts = [Chunk(i, 0, [5] * (1 + 9 * i), [2 * i, 2 * i + 1], d) for i, d in enumerate(draws)]
    decodes = [Chunk(c.sequence, c.end, [PENDING], c.blocks, c.draw) for c in prompts]

    gpu.counts.clear()
    first = loaded.runner.launch(
        Step([*prompts, Chunk(3, 0, [5, 6], [9], scoring=Scoring([6, 7], top=2))], copies=[(0, 7)])
    )
    assert gpu.counts.keys() >= {"_copy_blocks", "replays", "_sample", "uploads"}
    gpu.counts.clear()
    second = loaded.runner.launch(Step(decodes))
    assert gpu.counts["replays"] == 1 and gpu.counts["_decode"] == 0
    long = loaded.runner.launch(Step([*decodes, Chunk(4, 0, [5] * 600, [9] * 38)]))
    assert gpu.counts["replays"] == 1 and gpu.counts.keys() >= {"_prefill", "_decode"}
    for result in first.result(), second.result(), long.result():
        assert [each.sequence for each in result.sampled if isinstance(each, Sampled)] == [0, 1, 2]
        assert result.seconds == 0.002


@pytest.fixture(scope="module", params=["deepseek_v3", "glm_moe_dsa"])
def latent(request, tmp_path_factory):
    return save_lineage(tmp_path_factory.mktemp(request.param), request.param)


@pytest.mark.real
def test_latent_attention_is_replayed_and_queued_without_waiting(latent, gpu):
    loaded, stream = load(latent), Chunk(0, 0, [5], [0], draw())
    assert not loaded.fell_back
    gpu.counts.clear()
    loaded.runner.launch(Step([stream])).result()
    assert gpu.counts["replays"] == 1 and gpu.counts["_attend_latents"] == 0
    loaded.runner.launch(Step([stream, Chunk(1, 0, [5] * 600, [9] * 38)])).result()
    long_path = "_score_tokens" if loaded.config.indexer else "_prefill"
    assert gpu.counts["replays"] == 1 and gpu.counts.keys() >= {"_attend_latents", long_path}


def test_fp8_kv_fits_twice_the_blocks_and_its_steps_are_replayed(tiny_model, gpu):
    loaded = load(tiny_model, kv_cache_dtype="fp8", max_num_batched_tokens=4)
    assert not loaded.fell_back and loaded.pool.numel() == pytest.approx((72 - 19 - 1) * GIB)
    gpu.counts.clear()
    loaded.runner.launch(Step([Chunk(0, 0, [5], [1], draw())], copies=[(0, 7)]))
    assert gpu.counts["replays"] == gpu.counts["_copy_blocks"] == 1


@pytest.mark.parametrize("name", FORMS)
def test_quantised_matrices_can_be_captured(gpu, name):
    ops, form = choose_backend("triton", DEVICE, 1), FORMS[name]
    weight, down = (form.random(256, n, torch.bfloat16, torch.Generator()) for n in (256, 128))
    matrix = ops.pack(weight, torch.ones(256).bfloat16())
    experts = Experts(ops.pack_experts([weight] * 2), ops.pack_experts([down] * 2), 1, True, "silu")
    with gpu.setting("capturing", True):
        x = ops.linear(ops.embed(matrix, torch.zeros(3, dtype=torch.int32, device=DEVICE)), matrix)
        assert ops.mix_experts(x, x[:, :2].contiguous(), experts).shape == (3, 256)
    in_fp8 = int(form.element == "fp8")
    assert (gpu.counts["_round_to_fp8"], gpu.counts["_product"]) == (in_fp8, 3 - in_fp8)


@pytest.mark.real
@pytest.mark.parametrize("family", ["qwen3-moe"], indirect=True)
def test_the_experts_of_a_large_step_are_grouped_without_waiting(family, gpu):
    loaded = load(family, dtype="bfloat16", enforce_eager=True, num_blocks=64)
    for tokens, is_grouped in (512, False), (513, True):
        gpu.counts.clear()
        loaded.runner.launch(Step([Chunk(0, 0, [5] * tokens, [9] * 33)])).result()
        assert gpu.counts["_route"] and bool(gpu.counts["_product"]) != is_grouped


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_steps_with_adapters_are_replayed_and_queued_without_waiting(
    tiny_model, gpu, monkeypatch, dtype
):
    monkeypatch.setattr(low_rank_choice, "check_product", lambda *args: None)  # it needs values
    loaded = load(tiny_model, enable_lora=True, dtype=dtype)
    assert not loaded.fell_back
    adapter, greedy = loaded.lora.example, draw(temperature=0)
    chunks = [Chunk(0, 0, [5], [0], greedy), Chunk(1, 0, [5], [1], greedy, adapter=adapter)]
    gpu.counts.clear()
    loaded.runner.launch(Step(chunks)).result()
    assert gpu.counts["replays"] == 1 and gpu.counts["_decode"] == 0
    long = Chunk(2, 0, [5] * 600, [9] * 38, adapter=adapter)
    assert len(loaded.runner.launch(Step([*chunks, long])).result().sampled) == 2


@pytest.mark.parametrize(
    "slip",
    [
        lambda x: x[0, 0].item(),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x[torch.arange(1)],
        lambda x: x + torch.ones(x.shape),
        lambda x: torch.tensor([1], device=x.device),
        lambda x: torch.ones(1).to(x.device, non_blocking=True),
    ],
)
def test_a_hidden_wait_or_a_host_tensor_in_a_step_is_caught(gpu, slip):
    x = torch.ones(2, 2, device=DEVICE)
    slip_in_a_step = gpu.executor(1, "compute").submit
    slip_in_a_step(torch.relu, x)
    with pytest.raises((AssertionError, RuntimeError)):
        slip_in_a_step(slip, x)


def test_a_failed_capture_leaves_its_stream(tiny_model, gpu, monkeypatch):
    def fail_in_a_capture(backend, x, activation):
        assert not gpu.capturing
        return x.chunk(2, 1)[0]

    monkeypatch.setattr(
        "batonkv.kernels.gpu.backend.TritonBackend.gated_activation", fail_in_a_capture
    )
    assert load(tiny_model).fell_back
    assert not gpu.on_side_stream and not gpu.counts["replays"]


def test_weights_that_do_not_fit_get_one_line_with_the_numbers(tiny_model, gpu, monkeypatch):
    def full(*args):
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate")

    monkeypatch.setattr("batonkv.kernels.reference.ReferenceBackend.pack", full)
    with pytest.raises(
        StartupError, match=r"^\S+ has no room for the weights: of its 80.0 GiB.*free$"
    ):
        load(tiny_model)
