"""`send` without click, whose import is a good part of the time to deliver a message."""

from collections.abc import Iterable, Sequence
from typing import Any

import inboxd
from inboxd.cli import output
from inboxd.values.event import Event


def parse(argv: Sequence[str]) -> dict[str, Any] | None:
    """The arguments of `send ADDRESS TEXT [--as NAME]`. Any other line is left to click."""
    match argv:
        case ["send", address, text]:
            sender = None
        case ["send", address, text, "--as", sender]:
            pass
        case _:
            return None
    if address.startswith("-") or text.startswith("-"):
        return None
    return {"address": address, "text": text, "sender": sender}


def report(sent: Iterable[Event], as_json: bool) -> None:
    for event in sent:
        if as_json:
            output.say_json(event.to_dict())
        else:
            output.say(event.id)


def send(as_json: bool = False, **arguments: Any) -> None:
    try:
        sent = inboxd.send(**arguments)
    except inboxd.PartlySentError as error:
        report(error.sent, as_json)
        raise
    report(sent, as_json)
