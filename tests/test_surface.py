"""What users may rely on. Names may be added to surface.txt, and never changed or removed."""

import ast
import dataclasses
import inspect
import re
import typing

import click

import inboxd
from inboxd import testing
from inboxd.cli.main import cli
from inboxd.handlers.hooks import HOOK_PARSERS
from inboxd.mailbox.settings import TOP_LEVEL_KEYS
from inboxd.values import notices
from inboxd.values.bridge_options import BRIDGE_PARSERS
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


def parameters(call):
    for parameter in inspect.signature(call).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            for keys in typing.get_args(parameter.annotation):
                yield from (f"{key}=" for key in keys.__annotations__)
        elif parameter.kind is parameter.VAR_POSITIONAL:
            yield "*"
        elif parameter.name != "self":
            yield parameter.name + "=" * (parameter.kind is parameter.KEYWORD_ONLY)


def python_names():
    for name, value in [
        *((n, getattr(inboxd, n)) for n in inboxd.__all__),
        *((f"testing.{n}", getattr(testing, n)) for n in testing.__all__),
    ]:
        if dataclasses.is_dataclass(value):
            yield name, [field.name for field in dataclasses.fields(value)]
        elif typing.is_typeddict(value):
            yield name, [f"{key}=" for key in value.__annotations__]
        elif inspect.isclass(value) and issubclass(value, Exception):
            yield name, [base.__name__ for base in value.__bases__]
        else:
            yield name, [] if value is inboxd.Listener else parameters(value)
        for method, call in vars(value).items() if inspect.isclass(value) else ():
            if inspect.isfunction(call) and not method.startswith("_"):
                yield f"{name}.{method}", parameters(call)


def log_events():
    names = {getattr(each, "event", "") for each in vars(notices).values()} - {""}
    for path in (PROJECT / "daemon").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and re.fullmatch(
                r"\w*log\.(info|warning|error)", ast.unparse(node.func)
            ):
                names.add(node.args[0].value)
    return sorted(names)


def surface():
    rows = [(name, flags(command)) for name, command in commands()]
    rows += [
        ("config", TOP_LEVEL_KEYS),
        ("[[hook]]", HOOK_PARSERS),
        ("[bridge]", BRIDGE_PARSERS),
        ("log events", log_events()),
    ]
    return {(name, item) for name, items in [*rows, *python_names()] for item in ["", *items]}


def pinned():
    lines = (PROJECT / "tests/surface.txt").read_text().splitlines()
    return [(name, items.split()) for name, _, items in (line.partition(":") for line in lines)]


def page(name):
    return (PROJECT / "docs" / name).read_text()


def test_the_surface_is_pinned():
    """What is new goes on a line of its own at the end, so that no released line is edited."""
    assert surface() == {(name, item) for name, items in pinned() for item in ["", *items]}


def test_arguments_and_fields_keep_their_places():
    for name, items in python_names():
        by_place = [item for item in items if not item.endswith("=")]
        lines = (line for pinned_name, line in pinned() if pinned_name == name)
        assert by_place == [item for line in lines for item in line if not item.endswith("=")]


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
        ("config.md", [*TOP_LEVEL_KEYS, *HOOK_PARSERS]),
        ("bridge.md", BRIDGE_PARSERS),
        ("logs.md", log_events()),
        ("python.md", [n for n in inboxd.__all__ if n[1:] not in inboxd.__all__]),
    ):
        assert [each for each in names if not re.search(rf"`{each}\b", page(name))] == []
