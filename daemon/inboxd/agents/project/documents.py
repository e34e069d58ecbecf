"""Adding our keys to the text of a user's file, and taking them out. Nothing here touches a file.

What a file should mean afterwards is worked out on plain values. Its text is then edited to match,
and is read back before it is accepted.
"""

import json
import os
import re
import tomllib
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from inboxd import ConfigError, RefusedError
from inboxd.agents.calls import Json
from inboxd.agents.clients.toml_text import BOM, statements

LINES = "lines"  # the one key of a file that is neither JSON nor TOML
_JSON = (".json", ".jsonc")
_OWN_PREFIX = "inboxd"  # what is under a key of ours that begins so is ours alone
# Codex trusts a hook by its place in its list. This keeps the place of a group that we have taken
# out, so that the user's groups after it do not move.
_VACANCY: Json = {"hooks": []}


def meaning(path: Path, text: str | None) -> Json:
    text = (text or "").removeprefix(BOM)
    try:
        if path.suffix == ".toml":
            return tomllib.loads(text)
        if path.suffix not in _JSON:
            return {LINES: re.split("\r?\n", re.sub(r"\r?\n\Z", "", text))} if text else {}
        if not isinstance(keys := json.loads(text.strip() or "{}"), dict):
            raise ValueError("it is not an object")
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} does not parse ({error})") from None
    return keys


def with_ours(path: Path, theirs: Json, ours: Json) -> Json:
    both = dict(theirs)
    for key, value in ours.items():
        if key not in theirs or key.startswith(_OWN_PREFIX) or not isinstance(value, dict | list):
            both[key] = value
        elif not isinstance(theirs[key], type(value)):
            kind = "list" if isinstance(value, list) else "table of keys"
            raise ConfigError(f"in {path}, {key!r} is not a {kind}")
        elif isinstance(value, dict):
            both[key] = with_ours(path, theirs[key], value)
        else:
            both[key] = _with_items(theirs[key], value)
    return both


def has_ours(theirs: object, ours: object) -> bool:
    """The user may have added more, even to a table of ours."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return all(has_ours(theirs.get(key), value) for key, value in ours.items())
    if isinstance(ours, list) and isinstance(theirs, list):
        return _with_items(theirs, ours) == theirs
    return theirs == ours


def _hooks_in(item: object) -> list[Json]:
    hooks = item.get("hooks") if isinstance(item, dict) else None
    return hooks if isinstance(hooks, list) else []


def _with_items(theirs: list[Any], ours: list[Any]) -> list[Any]:
    items = list(theirs)
    for item in ours:
        if item in items or any(h in _hooks_in(each) for h in _hooks_in(item) for each in items):
            continue
        if _VACANCY in items:
            items[items.index(_VACANCY)] = item
        else:
            items.append(item)
    return items


def without_ours(theirs: Json, ours: Json, before: Json) -> Json:
    """`before` is what the file meant before we added to it. A value that is not ours stays."""
    left = dict(theirs)
    for key in ours.keys() & theirs.keys():
        value, now, was = ours[key], theirs[key], before.get(key)
        if key.startswith(_OWN_PREFIX):
            del left[key]
            continue
        if isinstance(value, dict) and isinstance(now, dict):
            left[key] = without_ours(now, value, was if isinstance(was, dict) else {})
        elif isinstance(value, list) and isinstance(now, list):
            left[key] = _without_items(now, value, was if isinstance(was, list) else [])
        elif now == value:
            left[key] = was
        if left[key] != now and left[key] in (None, {}, []) and was not in ({}, []):
            del left[key]
    return left


def _without_items(theirs: list[Any], ours: list[Any], before: list[Any]) -> list[Any]:
    if not (hooks := [hook for item in ours for hook in _hooks_in(item)]):
        return [each for each in theirs if each not in ours or each in before]
    # A hook of ours stays if the user has put one after it in the same group, or theirs would move.
    groups = [
        each | {"hooks": own[:-1]} if (own := _hooks_in(each)) and own[-1] in hooks else each
        for each in theirs
    ]
    while groups != theirs and groups[-1:] == [_VACANCY]:
        groups.pop()
    return groups


def rewritten(path: Path, text: str | None, wanted: Json) -> str:
    """The text, changed as little as can be to mean `wanted`."""
    if meaning(path, text := text or "") == wanted:
        return text
    start = BOM if text.startswith(BOM) else ""
    newline = "\r\n" if text.count("\r\n") == text.count("\n") > 0 else "\n"
    plain = text.removeprefix(start).replace(newline, "\n")
    for attempt in _attempts(path, plain, wanted):
        with suppress(ConfigError, UnicodeError):
            result = os.fsdecode(os.fsencode(start + attempt.replace("\n", newline)))
            if meaning(path, result) == wanted:
                return result
    raise RefusedError(f"{path} is written in a way that inboxd cannot edit without harm")


def _attempts(path: Path, text: str, wanted: Json) -> Iterator[str]:
    if path.suffix in _JSON:
        indent = found[1] if (found := re.search(r"\n([ \t]+)", text)) else "  "
        for is_ascii in (False, True):  # half of a surrogate pair can only be written as an escape
            yield json.dumps(wanted, indent=indent, ensure_ascii=is_ascii) + "\n"
    elif path.suffix != ".toml":
        yield "".join(f"{line}\n" for line in wanted.get(LINES, ()))
    else:
        # tomlkit puts a new table after the first dotted key of its parent, where it swallows the
        # keys below. So new tables go at the end, unless their parent is an inline table.
        text = _pruned(text and text.removesuffix("\n") + "\n", wanted)
        for at_the_end in (True, False):
            with suppress(TOMLKitError, ValueError, LookupError):
                document = tomlkit.parse(text)
                tables = _patch(document, tomllib.loads(text), wanted, at_the_end)
                parts = document.as_string(), tomlkit.dumps(tables)
                yield "\n".join(each.removesuffix("\n") + "\n" for each in parts if each)


def _pruned(text: str, wanted: Json) -> str:
    """tomlkit would take the comments below a table away with it, and those are the user's."""
    kept: list[str] = []
    for statement in statements(text):
        value: object = wanted
        for key in statement.path:
            value = value.get(key) if isinstance(value, dict) else value
        if value is not None:
            kept.append(statement.text)
        elif statement.is_header and kept[-1:] == ["\n"]:
            kept.pop()
    return "".join(kept)


def _patch(table: MutableMapping[str, Any], old: Json, new: Json, at_the_end: bool) -> Json:
    """Returns the new tables that are left for the end of the file."""
    later = {}
    for key in old.keys() - new.keys():
        del table[key]
    for key, value in new.items():
        if key in old and old[key] == value:
            continue
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            if inner := _patch(table[key], old[key], value, at_the_end):
                later[key] = inner
        elif isinstance(value, dict) and at_the_end and key not in old:
            later[key] = value
        else:
            table[key] = value
    return later
