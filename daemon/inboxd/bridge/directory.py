"""Who lives where: our announcement, the others', and the rosters that follow from them."""

import time
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from nats.aio.msg import Msg
from nats.js.errors import KeyNotFoundError
from nats.js.kv import KeyValue

from inboxd import FileError, RefusedError, Reporter, Settings
from inboxd.bridge.announcement import Announcement, rivals
from inboxd.bridge.link import BUCKET, FAILURES, FORGET_AFTER, PATIENCE, Link
from inboxd.bridge.memory import Memory
from inboxd.bridge.reconciler import Reconciler, View, hosts_by_team
from inboxd.runtime import disk, log, remotes
from inboxd.runtime.remotes import Remote, Remotes
from inboxd.runtime.threads import Bell, in_thread
from inboxd.values.address import is_glob
from inboxd.values.bridge_options import BridgeConfig
from inboxd.values.errors import did_you_mean
from inboxd.values.times import format_timestamp

_LOOK_EVERY = 1.0
_ANNOUNCE_EVERY = 30.0
_SAVE_EVERY = 5.0  # while only the times at which hosts were last seen change


class Directory:
    """Keeps `view` up to date, and exchanges announcements through the server's bucket."""

    def __init__(
        self, config: BridgeConfig, settings: Settings, reporter: Reporter, force: bool
    ) -> None:
        self._reporter = reporter
        self._config, self._settings, self._force = config, settings, force
        self._path = f"{settings.state_dir}/bridge.json"
        self.memory = memory = Memory.load(self._path)
        self.host = memory.host = config.host or memory.host
        self._reconciler = Reconciler(memory)
        self.view = View(self._me())
        self.guests_changed = Bell()
        self.bucket: KeyValue | None = None  # None unless we are connected and announced
        self._has_joined, self._has_seen_teams = False, anyio.Event()
        self._announced: tuple[str, float] = ("", 0)  # the version that we last sent, and when
        # For each host, the version of its announcement that we last caught up with.
        self._asked_for: dict[str, str] = {}
        self._saved: tuple[object, float] = (None, 0)
        self._heard, self._usurped = Bell(), Bell()
        self._refreshing, self._announcing = anyio.Lock(), anyio.Lock()

    def _me(self) -> Announcement:
        memory = self.memory
        claims = {each: memory.ranks.get(str(each), 0) for each in self._config.members}
        return Announcement(
            self.host, memory.instance, claims, {}, self._settings.limits.max_text_bytes
        )

    @property
    def faults(self) -> dict[str, str]:
        return self._reporter.faults

    def report(self, part: str, cause: str | None) -> None:
        """Set or clear the fault of one part of the bridge, and have remotes.json saved soon."""
        self._reporter.report(part, cause)
        self._heard.ring()

    async def refresh(self) -> None:
        """Bring the rosters, and what we would announce, up to date."""
        async with self._refreshing:
            others, problems = list(self.memory.others.values()), []
            try:
                view = await in_thread(partial(self._reconciler.reconcile, self._me(), others))
                if view.guests.keys() != self.view.guests.keys():
                    self.guests_changed.ring()
                self.view, problems = view, view.problems
                self._has_seen_teams.set()
                await self._save(others)
            except FileError as error:
                problems = [str(error)]
            if (cause := "; ".join(problems[:3]) or None) != self.faults.get("teams"):
                self.report("teams", cause)

    async def _save(self, others: list[Announcement]) -> None:
        memory, view, problem = self.memory, self.view, "; ".join(self.faults.values()) or None
        state, (saved, saved_at) = (view, others, problem), self._saved
        last_heard = max(memory.last_seen.values(), default=0)
        if state == saved and not (last_heard > saved_at < time.time() - _SAVE_EVERY):
            return
        seen = {host: format_timestamp(at) for host, at in memory.last_seen.items()}
        members = {
            folder: {name: Remote(host, seen.get(host)) for name, host in hosts.items()}
            for folder, hosts in hosts_by_team(view.guests).items()
        }
        now = time.time()
        await in_thread(partial(disk.save_private, self._path, memory.encode()))
        await in_thread(partial(remotes.write, self._settings.state_dir, Remotes(members, problem)))
        self._saved = state, now

    async def keep_fresh(self) -> None:
        while True:
            await self._heard.wait(_LOOK_EVERY)
            await self.refresh()
            await anyio.sleep(0.1)  # many announcements at once then cause only one refresh

    async def join(self, link: Link) -> None:
        """Learn who is there, and announce ourselves. Raises RefusedError if a name is held."""
        # An announcement with no teams in it would make the others remove their mirrors of ours.
        await self._has_seen_teams.wait()
        bucket = await link.prepare()
        watcher: Any = await bucket.watchall(inactive_threshold=PATIENCE)
        # We start from the hosts that we remember. If the server has lost its bucket, those that
        # are asleep would otherwise seem to have left.
        seen = {h: at for h, at in self.memory.last_seen.items() if at > time.time() - FORGET_AFTER}
        found = {host: each for host, each in self.memory.others.items() if host in seen}
        try:
            while entry := await watcher.updates(PATIENCE):
                if entry.operation:
                    found.pop(entry.key, None)
                elif each := _decoded(entry.key, entry.value or b""):
                    found[entry.key] = each
                    seen[entry.key] = entry.created.timestamp() if entry.created else time.time()
        finally:
            with anyio.move_on_after(1, shield=True), suppress(*FAILURES):
                await watcher.stop()
        ours = [host for host, each in found.items() if each.instance == self.memory.instance]
        self._claim({host: each for host, each in found.items() if host not in ours})
        self.memory.others = {h: each for h, each in found.items() if h not in (*ours, self.host)}
        self.memory.last_seen = {host: seen[host] for host in self.memory.others}
        await self.refresh()
        self._force, self._has_joined, self._announced = False, True, ("", 0)
        await self._announce(bucket)
        for former_name in {*ours} - {self.host}:
            await bucket.delete(former_name)
        self.bucket = bucket

    def teams_awaited(self) -> list[str]:
        """A line for the log about each team that we name and no other machine shares."""
        others = self.memory.others.values()
        theirs = {team for each in others for team in each.teams}
        theirs |= {team for each in others for _, team in each.claims if not is_glob(team)}
        return [
            f"no other machine has the team {team!r} yet{did_you_mean(team, theirs)}"
            for team in sorted({each.team for each in self._config.members})
            if not is_glob(team) and not any(each.shares(team) for each in others)
        ]

    def _claim(self, others: dict[str, Announcement]) -> None:
        """Rank our addresses. Without --force, raises RefusedError if another has our names."""
        way_out = "`inboxd bridge` with --force takes it over"
        if others.pop(self.host, None) and not self._force:
            raise RefusedError(
                f"another machine is called {self.host}:"
                f" rename this one with --host NAME (or the config's `host`), or {way_out}"
            )
        # On reconnecting, one member that was taken from us must not stop the mail of the rest.
        if self._has_joined:
            return
        ranks = {}
        for address in self._config.members:
            rank = self.memory.ranks.get(str(address))
            for theirs, host in sorted(rivals(address, others.values())):
                if rank is None or (-theirs, host) < (-rank, self.host):
                    if not self._force:
                        raise RefusedError(f"{address} lives on {host}; {way_out}")
                    rank = theirs + 1
            ranks[str(address)] = rank or 0
        self.memory.ranks = ranks

    async def on_announcement(self, message: Msg) -> None:
        host = message.subject.removeprefix(f"$KV.{BUCKET}.")
        self._learn(host, None if (message.headers or {}).get("KV-Operation") else message.data)

    def _learn(self, host: str, raw: bytes | None) -> None:
        """Take in the announcement of `host`. With None, the host has withdrawn it."""
        memory = self.memory
        known = memory.others.get(host)
        heard = known if known and known.encoded == raw else raw and _decoded(host, raw)
        if host == self.host:
            if heard and heard.instance != memory.instance:
                self._usurped.ring()
        elif heard and heard.instance != memory.instance:
            # The dict is replaced and not changed, since the reconciler's thread may be reading it.
            memory.others = memory.others if heard is known else memory.others | {host: heard}
            memory.last_seen[host] = time.time()
        elif raw is None:
            memory.others = {name: each for name, each in memory.others.items() if name != host}
        if heard is not known:
            self._heard.ring()

    async def catch_up_with(self, host: str, version: str) -> None:
        """Fetch the announcement that some mail names, since the mail may have come first."""
        known = self.memory.others.get(host)
        if self.bucket and self._asked_for.get(host) != version:
            if not known or known.version != version:
                with suppress(KeyNotFoundError):
                    self._learn(host, (await self.bucket.get(host)).value)
            await self.refresh()
            if host in self.memory.others:
                self._asked_for[host] = version

    async def announce(self) -> str:
        """Send our announcement if that is due, and return the version that the server has."""
        if not self.bucket:
            raise ConnectionError("the connection was lost")
        return await self._announce(self.bucket)

    async def _announce(self, bucket: KeyValue) -> str:
        def is_due() -> bool:
            version, at = self._announced
            return (
                version != self.view.announcement.version or time.monotonic() > at + _ANNOUNCE_EVERY
            )

        if is_due():
            async with self._announcing:
                if is_due():
                    ours = self.view.announcement
                    await bucket.put(self.host, ours.encoded)
                    self._announced = ours.version, time.monotonic()
        return self._announced[0]

    async def keep_announcing(self) -> None:
        """Returns if another machine takes our host name. The next `join` reports that."""
        while True:
            await self.announce()
            with anyio.move_on_after(_LOOK_EVERY / 4):
                await self._usurped.wait()
                return


def _decoded(host: str, raw: bytes) -> Announcement | None:
    try:
        return Announcement.decode(host, raw)
    except ValueError as error:
        log.warning("announcement_ignored", cause=str(error))
        return None
