"""All that `inboxd run` takes from the config: settings, hooks, and what runs beside them."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import ClassVar, NamedTuple, Protocol

from inboxd.bridge.config import BridgeConfig, configured_bridge
from inboxd.bridge.hub import configured_hub
from inboxd.mailbox.settings import Settings, Where
from inboxd.phone.pairing import Phone, configured_phone
from inboxd.service.hooks import load_config
from inboxd.values.errors import ConfigError, missing_extra
from inboxd.values.subscription import Subscription


class Companion(Protocol):
    """Runs beside the engine. A reload starts it afresh only if it is no longer equal."""

    kind: ClassVar[str]  # of its faults

    async def run(self) -> None: ...


class Loaded(NamedTuple):
    settings: Settings
    hooks: list[Subscription]
    companions: list[Companion]


@dataclass(frozen=True)
class _BridgeCompanion:
    kind: ClassVar = "bridge"
    config: BridgeConfig
    settings: Settings

    def __str__(self) -> str:
        members = " ".join(map(str, self.config.members))
        terms = ", if that has TLS and requires a login" * self.config.needs_protection
        return f"the bridge for {members}, through {self.config.servers}{terms}"

    async def run(self) -> None:
        from inboxd.bridge.run import run_bridge

        await run_bridge(self.config, self.settings)


@dataclass(frozen=True)
class _PhoneCompanion:
    kind: ClassVar = "phone"
    phone: Phone

    def __str__(self) -> str:
        return str(self.phone)

    async def run(self) -> None:
        from inboxd.phone.run import run_phone

        await run_phone(self.phone)


def companions_of(settings: Settings, hooks: Sequence[Subscription]) -> list[Companion]:
    """Raises ConfigError."""
    companions: list[Companion] = []
    if hub := configured_hub(settings):
        companions.append(hub)
    if bridge := configured_bridge(settings, hooks):
        companions.append(_BridgeCompanion(bridge, settings._replace(metrics=None)))
    if phone := configured_phone(settings):
        companions.append(_PhoneCompanion(phone))
    return companions


def load(where: Where, metrics: tuple[str, int] | None = None) -> Loaded:
    """Raises ConfigError. `metrics` takes the place of the config's."""
    settings, hooks = load_config(where)
    settings = settings._replace(metrics=metrics or settings.metrics)
    if settings.metrics and not find_spec("prometheus_client"):
        raise ConfigError(str(missing_extra("metrics", "metrics")))
    return Loaded(settings, hooks, companions_of(settings, hooks))
