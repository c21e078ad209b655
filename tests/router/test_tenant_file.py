"""The file of tenants: what it may hold, and what happens when it changes."""

import os

import pytest

from batonkv.common.errors import StartupError
from batonkv.router.tenancy.file import TenantFile
from batonkv.router.tenancy.tenant import OPERATOR


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tenants.yaml"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Expected `object`"),
        ("tenants:", "line 1 has no value"),
        ("tenants:\n- name: a\n  keys: []\n  models:\n  # - gone", "line 4 has no value"),
        ("tenants: [{name: a, keys: [], tokens_per_minute: }]", "has no value"),
        ("tenants: [{name: a, keys: [one], s3cret}]", "has no value"),
        ("tenants: [{name: équipe, keys: []}]", "ASCII letter or digit"),
        ("tenants: [{name: a, keys: [s3cret two]}]", "ASCII with no space - at `$.tenants[0]"),
        ("tenants: [{name: a, keys: [], weight: 'inf'}]", "weight"),
        ("tenants: [{name: a, keys: [], tokens_per_minute: '200,000'}]", "tokens_per_minute"),
        ("tenants:\n\t- name: a", "invalid YAML at line 2, column 1"),
        ("teams: []", "teams"),
        ("tenants: [{name: a}]", "keys"),
        ("tenants: [{name: a, keys: s3cret}]", "tenants[0].keys"),
        ("tenants: [{name: a, keys: [123]}]", "keys[0]"),
        ("tenants: [{name: a, keys: ['']}]", "keys[0]"),
        ('tenants: [{name: a, keys: ["s3cret\\n"]}]', "keys[0]"),
        ("tenants: [{name: 'a:b', keys: []}]", "name"),
        ("tenants: [{name: (api-key), keys: []}]", "name"),
        ("tenants: [{name: a, keys: [], weight: 0}]", "weight"),
        ("tenants: [{name: a, keys: [], weight: .nan}]", "weight"),
        ("tenants: [{name: a, keys: [], tokens_per_minute: 0}]", "tokens_per_minute"),
        ("tenants: [{name: a, keys: [], token_per_minute: 9}]", "token_per_minute"),
        ("tenants: [{name: a, keys: []}, {name: a, keys: []}]", "two tenants are named a"),
        ("tenants: [{name: a, keys: [s3cret]}, {name: b, keys: [s3cret]}]", "a and b have a key"),
        ("tenants:\n- name: a\n  keys: []\n  name: b\n  keys: []", "line 2 has a field twice"),
        ("tenants:\n- name: a\n  keys: [*s3cret]", "invalid YAML at line 3"),
        ("tenants: [{name: a, keys: [!!int s3cret]}]", "invalid YAML"),
        pytest.param("[" * 2000, "invalid YAML", id="deep"),
    ],
)
def test_a_mistake_is_named_and_no_key_is_quoted(path, text, cause):
    path.write_text(text)
    with pytest.raises(StartupError) as error:
        TenantFile(path)
    assert cause in str(error.value) and "s3cret" not in str(error.value)


@pytest.mark.parametrize("limit", ["200000", "'200000'", "2e5", "200_000", "200000.0"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_is_read_as_templates_and_windows_write_it(path, limit, encoding):
    lines = "tenants:", "", "- name: a", "  keys: [k]", "  models: null", "  tokens_per_minute: "
    path.write_bytes(("\r\n".join(lines) + limit).encode(encoding))
    (tenant,) = TenantFile(path).tenants
    assert (tenant.keys, tenant.models, tenant.tokens_per_minute) == (("k",), None, 200_000)


def test_only_a_regular_file_will_do(path):
    with pytest.raises(StartupError, match="No such file"):
        TenantFile(path)
    os.mkfifo(path)
    with pytest.raises(StartupError, match="regular file"):
        TenantFile(path)


def test_a_broken_file_keeps_the_last_good_tenants_and_says_so_once(path, caplog):
    path.write_text(good := "tenants: [&a {name: a, keys: [old]}, {<<: *a, name: b, keys: [b]}]")
    file = TenantFile(path, ["operator", "b"])
    for spoil in (lambda: path.write_text("tenants: ["), path.unlink):
        caplog.clear()
        spoil(), file.refresh(), file.refresh()
        assert not file.ok and file.owner([b"wrong", b"old"]).name == "a"
        assert [record.levelname for record in caplog.records] == ["ERROR"]
    path.write_text(good), file.refresh()
    assert file.ok and file.owner([b"b"]).name == "b"
    path.write_text(good.replace("old", "new")), file.refresh()
    assert not file.owner([b"old"]) and file.owner([b"new"]).name == "a"
    assert file.owner([b"operator"]) is OPERATOR and "new" not in repr(file.tenants)
