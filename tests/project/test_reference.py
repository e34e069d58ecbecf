"""Every name that users can use is in the reference."""

import ast
import inspect
import re

import click

import inboxd
from inboxd.bridge.config import BRIDGE_PARSERS
from inboxd.bridge.hub import HUB_PARSERS
from inboxd.cli.main import cli
from inboxd.handlers.hooks import HOOK_PARSERS
from inboxd.mailbox.settings import TOP_LEVEL_KEYS
from inboxd.phone.pairing import PHONE_PARSERS
from inboxd.values import notices
from support import PROJECT


def commands(group=cli, prefix="inboxd"):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}", command


def flags(command):
    return [p.opts[0] for p in command.params if isinstance(p, click.Option)]


def log_events():
    names = {getattr(each, "event", "") for each in vars(notices).values()} - {""}
    for path in (PROJECT / "daemon").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and re.fullmatch(
                r"\w*log\.(info|warning|error)", ast.unparse(node.func)
            ):
                names.add(node.args[0].value)
    return sorted(names)


def page(name):
    return (PROJECT / "docs/reference" / name).read_text()


def test_each_call_has_an_async_twin():
    calls = {name for name in inboxd.__all__ if inspect.isfunction(getattr(inboxd, name))}
    twins = {name for name in calls if inspect.iscoroutinefunction(getattr(inboxd, name))}
    assert twins == {f"a{name}" for name in calls - twins - {"listen", "to_xml"}}


def test_each_verb_has_an_example_and_its_flags_are_in_the_reference():
    text = page("commands.md")
    shared = (
        re.search(r"FILTERS: .*\n.*MESSAGE: .*\n.*STEERING: .*", text)[0]
        + " --root --state-dir --config"
    )
    for name, command in commands():
        assert f"  {name}" in command.help
        synopsis = re.search(rf"(^    {name}\b.*(\n {{8}}.*)*\n)+", text, re.MULTILINE)[0]
        assert [flag for flag in flags(command) if flag not in synopsis + shared] == [], name


def test_each_key_log_event_and_python_name_is_in_the_reference():
    for name, names in (
        (
            "config.md",
            [*TOP_LEVEL_KEYS, *HOOK_PARSERS, *BRIDGE_PARSERS, *PHONE_PARSERS, *HUB_PARSERS],
        ),
        ("logs.md", log_events()),
        ("python.md", [n for n in inboxd.__all__ if n[1:] not in inboxd.__all__]),
    ):
        assert [each for each in names if not re.search(rf"`{each}\b", page(name))] == []
