import os
import signal

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read once, when transformers imports Triton

from batonkv.common.garbage import settle_memory
from batonkv.engine import LLM
from support.models import save_tiny_model
from support.timeouts import pytest_timeout_set_timer  # noqa: F401

torch.set_num_threads(1)  # its spinning threads crawl beside the processes under test
# A shell's background job ignores Ctrl-C, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    settle_memory()  # or every full collection walks torch and transformers


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny model"))


@pytest.fixture(scope="session")
def llm(tiny_model):
    return LLM(tiny_model, dtype="float32", threads=1, num_blocks=1024)


@pytest.fixture(scope="session")
def cramped_llm(tiny_model):
    """Room for 128 tokens in all, computed a few at a time: any batch is preempted."""
    limits = {"num_blocks": 8, "max_num_batched_tokens": 20, "max_num_seqs": 3}
    return LLM(tiny_model, dtype="float32", threads=1, **limits)
