"""Whatever a release offered is still there, and means the same. More may be added."""

import pytest

from support.release import chart, commands, python, server
from support.release.facts import broken, of_schema, tersely
from support.release.records import RELEASES, read

PARTS = {"python": python, "chart": chart, "server": server}
COMMANDS = {
    f"{release}-{command}": (command, flags)
    for release in RELEASES
    for command, flags in commands.by_command(read(release, "commands")).items()
}


@pytest.mark.parametrize(("command", "flags"), COMMANDS.values(), ids=COMMANDS)
def test_a_released_command_line_means_the_same(command, flags):
    for arguments, variables, meant in commands.command_lines(flags):
        now = commands.meaning(command, arguments, variables)
        assert {flag: now.get(flag, "no such flag") for flag in meant} == meant, arguments


@pytest.mark.parametrize("part", PARTS)
def test_a_released_surface_only_grows(part, tmp_path):
    now = PARTS[part].observe(tmp_path)
    for release in RELEASES:
        lost = broken(read(release, part), now)
        assert not lost, "\n".join(f"{release}, {what}: {facts}" for what, facts in lost.items())


def test_a_schema_may_widen_but_not_narrow():
    def surface(**fields):
        return {"body": of_schema({"type": "object", "properties": fields}, {})}

    then = tersely(surface(mode={"enum": ["a", "b"]}, count={"type": "integer"}))
    assert not broken(then, surface(mode={"type": "string"}, count={"type": "number"}, more={}))
    assert broken(then, surface(mode={"enum": ["a"]})) == {"body": ["count:integer", 'mode="b"']}
