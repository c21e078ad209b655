"""Whose node is whose, and what a router takes from a node's bundle."""

import asyncio
import json
from dataclasses import replace
from unittest.mock import Mock

import msgspec
import pytest

from batonkv.checkpoint.fingerprint import tokenizer_digest
from batonkv.checkpoint.opening import open_model
from batonkv.cli.bundle import Packer, unpacked
from batonkv.cli.flags import ModelFlags, ProcessFlags, RouterFlags
from batonkv.cli.served_model import Shared, open_served_model
from batonkv.cluster.discovery import StaticDiscovery
from batonkv.common.errors import ProtocolError, StartupError
from batonkv.protocol.bundle import Bundle
from batonkv.protocol.cluster import ModelCard
from batonkv.protocol.connection import proof_of
from batonkv.router.learning import Learner
from batonkv.router.live_catalog import LiveCatalog
from batonkv.router.ownership import owner_of
from batonkv.text.chat import Chat, Message
from support.fleet import eventually
from support.models import save_byte_tokenizer

HELLO = [msgspec.convert({"role": "user", "content": "hi"}, Message)]


def card(source, *names, digest="1"):
    return ModelCard(names=names or (source,), is_named=bool(names), source=source, digest=digest)


@pytest.mark.parametrize(
    ("node", "owner"),
    [
        (card("v2", "chat"), "chat"),  # new weights
        (card("v2", "renamed", "chat"), "chat"),
        (card("v2", "default"), "chat"),
        (card("v1"), "chat"),  # only the router was given a name
        (card("plain", "canary"), None),
        (card("v1@another-revision"), None),
        (card("v1", "canary"), None),
        (card("tuned", "tuned", "default"), None),
        (card("v2"), None),
        (card("far", "near"), None),  # or it would depend on which node a router met first
        (card("far", "far", "chat"), "far"),
    ],
)
def test_a_name_decides_whose_a_node_is(node, owner):
    found = owner_of(node, [card("v1", "chat", "default"), card("plain")], [card("far")])
    assert (found and found.name) == owner


def opener(router=None):
    def open_bundle(card, words, folder):
        model, flags = unpacked(card, words, folder, ProcessFlags(), router or RouterFlags())
        return open_served_model(model, *flags, Shared(None, None))

    return open_bundle


def signed(bundle, secret=""):
    return msgspec.structs.replace(bundle, proof=proof_of(secret, bundle.digest()))


def packed(model, source=None, router_flags=""):
    source = source or ModelFlags()
    checkpoint = open_model(str(model), source, "tokenizer")
    return signed(Packer.of_node(source, ProcessFlags(), router_flags).pack(checkpoint))


@pytest.fixture
def bundles(monkeypatch):
    """What the node at each address would send."""

    async def fetch(learner, address):
        return bundles.pop(address.host)

    bundles = {}
    monkeypatch.setattr(Learner, "_fetch", fetch)
    return bundles


def learn(bundles, bundle, router=None):
    bundles["node"] = bundle
    return asyncio.run(Learner("", None, opener(router)).learn(Mock(host="node"), card("m")))


def test_a_bundle_has_what_the_nodes_flags_name_and_no_weights(tiny_model, tmp_path, bundles):
    save_byte_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ 'elsewhere' }}")
    (tmp_path / "generation_config.json").write_text(json.dumps({"max_new_tokens": 7}))
    places = {"tokenizer": str(tmp_path), "generation_config": str(tmp_path)}
    source = ModelFlags(**places, hf_overrides={"max_position_embeddings": 99})
    bundle = packed(tiny_model, source, "--queue-timeout 3")
    for path in tmp_path.iterdir():
        path.unlink()
    router = RouterFlags(chat_template="{{ 'the first model' }}", node_wait=5, queue_timeout=1)
    model, _ = learn(bundles, bundle, router)
    assert not [name for name in bundle.files if "safetensors" in name]
    assert model.builder.tokenizer.template.render(Chat(messages=HELLO)) == "elsewhere"
    assert (model.builder.max_output_tokens, model.fleet.context_tokens) == (7, 99)
    assert (model.fleet.settings.queue_timeout_s, model.fleet.settings.node_wait_s) == (3, 5)


@pytest.mark.parametrize(
    ("bundle", "cause"),
    [
        (signed(Bundle([], {}), "another secret"), "not signed"),
        (signed(Bundle([], {"../outside": b""})), "outside its folder"),
        (signed(Bundle(["--trust-remote-code"], {})), "needs --trust-node-code"),
        (signed(Bundle(["--trust-node-code"], {})), "is the same for every model"),
        (signed(Bundle(["--of-a-later-release"], {})), "--of-a-later-release"),
        (signed(Bundle([], {"model/config.json": b"{"})), "not valid JSON"),
    ],
)
def test_a_bundle_that_will_not_do_is_named_and_not_asked_for_again_at_once(bundles, bundle, cause):
    learner, bundles["node"] = Learner("", None, opener()), bundle
    for _ in range(2):
        with pytest.raises(ProtocolError, match=f"cannot open its model 'm': .*{cause}"):
            asyncio.run(learner.learn(Mock(host="node"), card("m")))


def test_a_node_checks_its_router_flags_as_it_starts():
    for flags, cause in ("--dtype float32", "--dtype"), ("--chat-template none", "readable file"):
        with pytest.raises(StartupError, match=cause):
            Packer.of_node(ModelFlags(), ProcessFlags(), flags)


def test_a_learned_model_follows_its_nodes(tiny_model, tmp_path, bundles, monkeypatch):
    """To another tokenizer once the last of the old nodes has gone, and then out of the catalog."""
    save_byte_tokenizer(tmp_path)
    path = tmp_path / "tokenizer.json"
    path.write_text(path.read_text().replace("<|endoftext|>", "<|other|>"))
    bundles |= {
        "old": packed(tiny_model),
        "new": packed(tiny_model, ModelFlags(tokenizer=str(tmp_path))),
    }
    flags = ModelFlags(), ProcessFlags(served_model_name=["first"]), RouterFlags()
    first = open_served_model(str(tiny_model), *flags, Shared(None, None))
    catalog = LiveCatalog({card("first"): first}, opener())
    monkeypatch.setattr("batonkv.router.live_catalog._REVIEW_S", 0.01)

    def home_of(host, node, tokenizer=tiny_model):
        info = Mock(card=node, tls=False, fingerprint=Mock(tokenizer=tokenizer_digest(tokenizer)))
        return catalog._find_home(Mock(host=host), info)

    async def scenario():
        running = asyncio.create_task(catalog.run(StaticDiscovery(frozenset())))
        await asyncio.sleep(0)
        released = card("whatever", digest="")
        assert await home_of("released", released) is first.fleet.nodes
        old = await home_of("old", card("m"))
        assert await home_of("released", card("m", digest="")) is old is not first.fleet.nodes
        with pytest.raises(ProtocolError, match="its model is 'whatever'"):
            await home_of("released", released)

        old._boot_ids.add("linked")
        with pytest.raises(ProtocolError, match="its tokenizer differs"):
            await home_of("new", card("m", digest="2"), tmp_path)
        old._boot_ids.clear()
        assert await home_of("new", card("m", digest="2"), tmp_path) is not old
        folder = list(catalog)[1].checkpoint.folder
        monkeypatch.setattr("batonkv.router.live_catalog._FORGET_S", 0)
        await asyncio.to_thread(eventually, lambda: not folder.exists())
        assert list(catalog) == [first] and not running.done()

    asyncio.run(scenario())


@pytest.mark.real
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "HuggingFaceTB/SmolVLM-256M-Instruct",
    ],
)
def test_a_learned_model_is_the_one_that_a_router_would_be_given(name, bundles):
    given = open_served_model(name, ModelFlags(), ProcessFlags(), RouterFlags(), Shared(None, None))
    learned, _folder = learn(bundles, packed(name))
    assert learned.checkpoint.pooling == given.checkpoint.pooling
    assert learned.checkpoint.config == given.checkpoint.config
    assert replace(learned.fleet.settings, model_name=name) == given.fleet.settings
    assert bool(learned.builder.image_reader) == ("VLM" in name)
