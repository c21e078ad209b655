import httpx
import pytest

from support.fleet import fleet


@pytest.fixture(scope="package")
def split_fleet(tiny_model):
    """A router, a prefill node and a decode node. Every prompt passes through both."""
    flags = "--served-model-name", "acme/tiny", "--disaggregate", "always"
    with fleet(tiny_model, ["prefill"], ["decode"], router_flags=flags) as processes:
        yield processes


@pytest.fixture(scope="package")
def split(split_fleet):
    return split_fleet[0]


@pytest.fixture(scope="package")
def http(split):
    with httpx.Client(base_url=split.url, trust_env=False, timeout=60) as client:
        yield client
