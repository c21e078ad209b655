"""Whose node is whose, and what a router takes from a node's bundle."""

import asyncio
import json
import shutil
from dataclasses import replace
from unittest.mock import Mock

import msgspec
import pytest

from batonkv.checkpoint.fingerprint import tokenizer_digest
from batonkv.checkpoint.opening import open_model
from batonkv.cli.bundle import Packer, card_of, unpacked
from batonkv.cli.flags import ModelFlags, ProcessFlags, RouterFlags
from batonkv.cli.served_model import Shared, open_served_model
from batonkv.cluster.discovery import StaticDiscovery
from batonkv.common.errors import ProtocolError, StartupError
from batonkv.protocol.bundle import Bundle
from batonkv.protocol.cluster import ModelCard
from batonkv.protocol.connection import proof_of
from batonkv.protocol.generation import Request
from batonkv.router.learning import Learner
from batonkv.router.live_catalog import LiveCatalog
from batonkv.router.menu import Menu
from batonkv.router.ownership import owner_of
from batonkv.router.tenancy.tenant import Tenant
from batonkv.text.chat import Chat, Message
from support.fleet import eventually
from support.models import save_byte_tokenizer, save_tiny_model
from support.release.checkpoints import save_adapter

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
    return bundle.signed(secret)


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


def learn(bundles, bundle, tokenizer, router=None):
    bundles["node"], learner = bundle, Learner("", None, opener(router))
    return asyncio.run(learner.learn(Mock(host="node"), card("m"), tokenizer))


def test_a_bundle_has_what_the_nodes_flags_name_and_no_weights(tiny_model, tmp_path, bundles):
    save_byte_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ 'elsewhere' }}")
    (tmp_path / "generation_config.json").write_text(json.dumps({"max_new_tokens": 7}))
    places = {"tokenizer": str(tmp_path), "generation_config": str(tmp_path)}
    source = ModelFlags(**places, hf_overrides={"max_position_embeddings": 99})
    bundle = packed(tiny_model, source, "--queue-timeout 3")
    tokenizer = tokenizer_digest(tmp_path)
    for path in tmp_path.iterdir():
        path.unlink()
    router = RouterFlags(chat_template="{{ 'the first model' }}", node_wait=5, queue_timeout=1)
    model, _ = learn(bundles, bundle, tokenizer, router)
    assert not [name for name in bundle.files if "safetensors" in name]
    assert model.builder.tokenizer.template.render(Chat(messages=HELLO)) == "elsewhere"
    assert (model.builder.max_output_tokens, model.fleet.context_tokens) == (7, 99)
    assert (model.fleet.settings.queue_timeout_s, model.fleet.settings.node_wait_s) == (3, 5)


@pytest.mark.parametrize(
    ("bundle", "cause"),
    [
        (signed(Bundle([], {}), "another secret"), "not signed"),
        (Bundle([], {}, proof_of("", Bundle([], {}).digest())), "not signed"),  # a handshake's
        (signed(Bundle(["--allowed_media_domains=a.example"], {})), "only a router may"),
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
            asyncio.run(learner.learn(Mock(host="node"), card("m"), ""))


def test_files_that_have_changed_under_their_node_are_not_learned(tiny_model, bundles):
    with pytest.raises(ProtocolError, match="have changed since its node started"):
        learn(bundles, packed(tiny_model), "the one that it loaded")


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


def run_catalog(model, scenario):
    """`scenario` gets a catalog that was given `model`, and a way to bring it a node."""
    flags = ModelFlags(), ProcessFlags(), RouterFlags()
    first = open_served_model(str(model), *flags, Shared(None, None))
    catalog = LiveCatalog({card_of(str(model), *flags[:2]): first}, opener())
    fingerprint = Mock(tokenizer=tokenizer_digest(model))

    def home_of(node):
        info = Mock(card=node, tls=False, fingerprint=fingerprint)
        return catalog._find_home(Mock(host="node"), info)

    async def main():
        running = asyncio.create_task(catalog.run(StaticDiscovery(frozenset())))
        await asyncio.sleep(0)
        await scenario(catalog, home_of)
        assert not running.done()

    asyncio.run(main())


def test_an_unnamed_copy_is_the_routers_model_and_a_fine_tune_is_not(
    tiny_model, tmp_path, bundles, caplog
):
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    tuned = save_tiny_model(tmp_path / "tuned", seed=7)

    async def scenario(catalog, home_of):
        for folder, names in (copy, None), (tuned, None), (copy, ["canary"]):
            bundles["node"], process = packed(folder), ProcessFlags(served_model_name=names)
            home = await home_of(card_of(str(folder), ModelFlags(), process, "1", folder))
            assert home is list(catalog)[-1].fleet.nodes
        assert [model.name for model in catalog] == [str(tiny_model), str(tuned), "canary"]

    run_catalog(tiny_model, scenario)
    [warning] = [line for line in caplog.messages if "--served-model-name" in line]
    assert str(tuned) in warning


def test_a_rollout_gives_a_learned_model_adapters_that_count_for_it(tiny_model, tmp_path, bundles):
    save_adapter(tmp_path / "sql", "plain")

    async def scenario(catalog, home_of):
        bundles["node"] = packed(tiny_model)
        await home_of(card("m", "m"))
        bundles["node"] = packed(tiny_model, router_flags=f"--lora-dir={tmp_path}")
        node = card("m", "m", digest="2")
        await catalog._learn(Mock(host="node"), node, tokenizer_digest(tiny_model))
        offer = Menu(catalog, bill := Mock()).pick("sql")
        bill.move_to.assert_called_once_with("m")
        request = Request(prompt=[1], sampling=Mock(), adapter_name="sql")
        assert (await offer.model.fleet.resolver.with_digest(request)).adapter

    run_catalog(tiny_model, scenario)


def test_a_tenant_with_only_an_adapter_in_a_folder_need_not_name_it(tiny_model, tmp_path, bundles):
    save_adapter(tmp_path / "sql", "plain")

    async def scenario(catalog, home_of):
        bundles["node"] = packed(tiny_model, router_flags=f"--lora-dir={tmp_path}")
        await home_of(card("m", "m"))
        menu = Menu(catalog, Mock(tenant=Tenant("team", (), models=frozenset({"sql"}))))
        assert menu.pick(None).name == menu.pick(None, ["generate"]).name == "sql"

    run_catalog(tiny_model, scenario)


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
    learned, _folder = learn(bundles, packed(name), given.fleet.settings.tokenizer_digest)
    assert learned.checkpoint.pooling == given.checkpoint.pooling
    assert learned.checkpoint.config == given.checkpoint.config
    assert replace(learned.fleet.settings, model_name=name) == given.fleet.settings
    assert bool(learned.builder.image_reader) == ("VLM" in name)
