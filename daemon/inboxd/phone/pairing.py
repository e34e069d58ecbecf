"""The phone's options, whom it speaks for, and what it keeps in the state folder."""

import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import urlsplit

from inboxd.journal import locks
from inboxd.journal.locks import exclusively
from inboxd.mailbox import lookup, projects, speakers
from inboxd.mailbox.settings import Settings, configured, path_list, projects_file, real_roots
from inboxd.runtime import disk
from inboxd.runtime.network import is_on_loopback, server_of
from inboxd.values import options
from inboxd.values.address import Address, is_glob
from inboxd.values.errors import (
    FileError,
    RefusedError,
    TeamNotFoundError,
    UsageError,
    missing_extra,
)
from inboxd.values.jsontext import decode_as
from inboxd.values.times import parse_duration


def _url(value: object) -> str:
    """No error quotes it, since it may hold a token."""
    try:
        parts = urlsplit(text := options.string(value).strip().rstrip("/"))
        is_a_server = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if is_a_server and not (parts.path or parts.query or parts.fragment):
            return text
    except ValueError:
        pass
    raise UsageError("write the server alone, as https://HOST; inboxd makes the topic")


def _person(value: object) -> Address:
    text = options.string(value).strip()
    if is_glob((person := Address.parse(text if "@" in text else f"{text}@*")).member):
        raise UsageError("name one member, such as ada@shop")
    return person


PHONE_PARSERS: dict[str, options.Parser] = {
    "url": _url, "as": _person, "delay": parse_duration, "trusted_network": options.boolean,
}  # fmt: skip


@dataclass
class Pairing:
    """The content of `phone.json`."""

    url: str = field(repr=False)
    topic: str = field(repr=False)
    heard: dict[str, int] = field(default_factory=dict)  # the server's time of each recent message
    shown: dict[str, str] = field(default_factory=dict)  # by an alert's key, its notification's id
    words: list[tuple[str, str]] = field(default_factory=list)  # the id and text of each yet to go
    person: str | None = None  # as it was given with `--as`

    @property
    def server(self) -> str:
        return f"{urlsplit(self.url).scheme}://{server_of(self.url)}"

    @staticmethod
    def path_in(state_dir: str) -> str:
        return f"{state_dir}/phone.json"

    @classmethod
    def load(cls, state_dir: str) -> "Pairing | None":
        path = Path(cls.path_in(state_dir))
        try:
            with disk.naming(str(path), "read"):
                return decode_as(cls, path.read_bytes()) if path.exists() else None
        except ValueError:
            raise FileError(f"{path} is damaged: `inboxd phone --forget`, and pair again") from None

    def save(self, state_dir: str) -> None:
        disk.save_private(self.path_in(state_dir), json.dumps(vars(self)).encode())

    def is_current(self, state_dir: str) -> bool:
        """False once it has been forgotten. A file that has gone or is damaged is written anew."""
        with suppress(FileError):
            return (self.load(state_dir) or self).topic == self.topic
        return True

    def save_if_current(self, state_dir: str) -> None:
        with _locked(state_dir):
            if self.is_current(state_dir):
                self.save(state_dir)


@contextmanager
def _locked(state_dir: str) -> Iterator[None]:
    with disk.naming(state_dir, "write"):
        Path(state_dir).mkdir(0o700, parents=True, exist_ok=True)
    with exclusively(f"{state_dir}/phone.lock"):
        yield


def forget(settings: Settings) -> str:
    """Returns what has happened. A running or configured phone goes on, with a new topic."""
    state_dir, old = settings.state_dir, None
    with _locked(state_dir):
        if not (path := Path(Pairing.path_in(state_dir))).exists():
            return "No phone is paired."
        with suppress(FileError):
            old = Pairing.load(state_dir)
        is_running = locks.is_running(state_dir, Phone.kind)
        if old and (is_running or configured(settings, "phone", dict) is not None):
            Pairing(old.url, secrets.token_hex(16), person=old.person).save(state_dir)
            return "The old topic does nothing any more. `inboxd phone` shows the new one."
        if is_running:
            raise RefusedError(f"{path} is damaged, so stop the phone first; its topic still works")
        with disk.naming(str(path), "remove"):
            path.unlink()
    return "The old topic does nothing any more."


@dataclass(frozen=True)
class Phone:
    kind: ClassVar = "phone"
    url: str = field(repr=False)
    person: Address | None
    delay: float
    settings: Settings

    def __str__(self) -> str:
        return f"the phone, through {server_of(self.url)}"

    @classmethod
    def of(cls, given: Mapping[str, Any], settings: Settings) -> "Phone":
        """With no `url`, the server and the person are those of the last pairing."""
        keys = options.parse_options(given, PHONE_PARSERS)
        if not all(map(find_spec, ("httpx2", "segno"))):
            raise missing_extra("the phone", "phone")
        if inside := speakers.enclosure(*settings.roots):
            raise RefusedError(f"{inside}, and the phone speaks for a person: ask your user")
        if not (url := keys.get("url")):
            if not (pairing := Pairing.load(settings.state_dir)):
                raise UsageError(
                    "url: name an ntfy server, such as https://ntfy.sh. Whoever runs it sees the"
                    " text, and can answer for you"
                )
            url = pairing.url
            keys.setdefault("as", pairing.person and _person(pairing.person))
        elif url.startswith("http:") and not (keys.get("trusted_network") or is_on_loopback(url)):
            raise RefusedError(
                "a server on another host needs https, or others on the network can read your mail"
                " and approve for you. If you trust them all, give --trusted-network, or set"
                " trusted_network = true in [phone]"
            )
        return cls(url, keys.get("as"), keys.get("delay", 30.0), settings._replace(metrics=None))

    def pairing(self) -> Pairing:
        """Another server gets another topic, since the last one's keeper knows the old."""
        state_dir = self.settings.state_dir
        with _locked(state_dir):
            found, new = Pairing.load(state_dir), Pairing(self.url, secrets.token_hex(16))
            pairing = found if found and found.server == new.server else new
            pairing.url, pairing.person = self.url, self.person and str(self.person)
            pairing.save(state_dir)
        return pairing

    def people(self) -> tuple[list[Address], Settings]:
        """The person in each of their teams, and settings whose roots have those teams."""
        ties, settings = projects.read(projects_file()).projects, self.settings
        roots = (each for tie in ties for each in path_list(tie.variables.get("INBOXD_ROOT", "")))
        settings = settings._replace(
            roots=real_roots([*settings.roots, *roots], settings.state_dir)
        )
        people = [self.person] if self.person else [Address(t.person, t.team) for t in ties]
        if not people:
            raise UsageError(
                "there is no project, so say who you are: --as NAME@TEAM, or `as` in [phone]"
            )
        return list(dict.fromkeys(people)), settings

    def require_people(self) -> list[Address]:
        """A team that is not there may yet be made, but a member that it lacks is a typo."""
        people, settings = self.people()
        for each in people if self.person else ():
            with suppress(TeamNotFoundError):
                lookup.require_exists(settings.roots, each)
        return people


def configured_phone(settings: Settings) -> Phone | None:
    return configured(settings, "phone", lambda table: Phone.of(table, settings))
