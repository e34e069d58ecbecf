"""Who lives where: our announcement, the others', and the rosters that follow from them."""

import os
import time
from contextlib import suppress
from functools import partial

import anyio
from nats.aio.msg import Msg
from nats.js.errors import APIError, KeyNotFoundError
from nats.js.kv import KeyValue

from inboxd import FileError, RefusedError, Reporter, Settings
from inboxd.bridge import presence, stream
from inboxd.bridge.announcement import PROTOCOL, Announcement, rivals
from inboxd.bridge.config import BridgeConfig
from inboxd.bridge.link import Link, cause_of
from inboxd.bridge.memory import Memory, files_in
from inboxd.bridge.presence import MemberStates
from inboxd.bridge.reconciler import Reconciler, View, hosts_by_team
from inboxd.bridge.stream import BUCKET, FORGET_AFTER
from inboxd.bridge.visitors import Visitors
from inboxd.mailbox import remotes
from inboxd.mailbox.remotes import Remote, Remotes
from inboxd.runtime import disk, log
from inboxd.runtime.threads import Bell, in_thread
from inboxd.values.address import Address
from inboxd.values.errors import did_you_mean
from inboxd.values.times import format_timestamp

_LOOK_EVERY = 1.0
_LARGEST_WITH_PRESENCE = 32 << 10  # more would hold up the mail on a slow link
_CALLER_NOTED_EVERY = 86400.0
_SAVE_EVERY = 5.0  # while only the times at which hosts were last seen change


class Directory:
    """Keeps `view` up to date, and exchanges announcements through the server's bucket."""

    def __init__(
        self, config: BridgeConfig, settings: Settings, reporter: Reporter, force: bool
    ) -> None:
        self._reporter = reporter
        self._config, self._settings, self._force = config, settings, force
        self.memory = memory = Memory.load(settings.state_dir, config.host)
        self.host, self.visitors = memory.host, Visitors(settings.state_dir)
        self._last_started, memory.past.started = memory.past.started, time.time()
        self._reconciler = Reconciler(memory)
        self.view, self.presence = View(self._me()), MemberStates(reporter)
        self._announced_presence: object = None
        self._most_bytes = 0  # that an announcement may grow to
        self.guests_changed, self.visitors_changed = Bell(), Bell()
        self.stream = ""  # the identity of the server's stream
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
        addresses = {each: memory.ranks.get(str(each), 0) for each in self._config.members}
        most = self._settings.limits.max_text_bytes
        return Announcement(self.host, memory.instance, addresses, {}, most, memory.past.started)

    @property
    def own_names(self) -> set[str]:
        return {self.host, *self.memory.past.hosts}

    def home_of(self, address: Address) -> str | None:
        """The host that a member of one of our teams lives on, if any announces it."""
        if not (known := self.memory.teams.get(address.team)):
            return None
        return self.host if address.member in known.mine else known.guests.get(address.member)

    def mismatch_with(self, host: str) -> str | None:
        """Why no mail is sent to that machine. It might not confirm the mail, or might drop it."""
        if (other := self.memory.others.get(host)) and other.protocol != PROTOCOL:
            age = "an older" if other.protocol < PROTOCOL else "a newer"
            return (
                f"the machine {host} runs {age} inboxd, so its mail waits until both run the same"
            )
        return None

    def sends_from_here(self, sender: Address) -> bool:
        home = self.home_of(sender)
        return home == self.host if home else str(sender) in self.memory.past.callers

    async def note_caller(self, sender: Address) -> None:
        """From now on we take mail for it, so that it can be answered."""
        past, now = self.memory.past, time.time()
        if past.callers.get(str(sender), 0) < now - _CALLER_NOTED_EVERY:
            recent = {name: at for name, at in past.callers.items() if at > now - FORGET_AFTER}
            past.callers = recent | {str(sender): now}
            await self.refresh()

    @property
    def faults(self) -> dict[str, str]:
        return self._reporter.faults

    def report(self, part: str, cause: str | None) -> None:
        """Set or clear the fault of one part of the bridge."""
        if cause != self.faults.get(part):
            self._reporter.report(part, cause)
            self._heard.ring()

    async def refresh(self) -> None:
        """Bring the rosters, and what we would announce, up to date."""
        async with self._refreshing:
            others, problems = list(self.memory.others.values()), []
            try:
                facts = self._me(), others, self.visitors.addresses
                view = await in_thread(partial(self._reconciler.reconcile, *facts))
                if view.guests.keys() != self.view.guests.keys():
                    self.guests_changed.ring()
                    self.visitors_changed.ring()
                self.view, problems = view, view.problems
                self._has_seen_teams.set()
                await self._save(others)
            except FileError as error:
                problems = [str(error)]
            self.report("teams", "; ".join(problems[:3]) or None)

    async def _save(self, others: list[Announcement]) -> None:
        memory, view = self.memory, self.view
        state = view, others, memory.past.callers, memory.past.hosts
        saved, saved_at = self._saved
        last_heard = max(memory.last_seen.values(), default=0)
        has_old_times = last_heard > saved_at and time.time() > saved_at + _SAVE_EVERY
        if (state, self._files()) == saved and not has_old_times:
            return
        seen = {host: format_timestamp(at) for host, at in memory.last_seen.items()}
        members = {
            folder: {name: Remote(host, seen.get(host)) for name, host in hosts.items()}
            for folder, hosts in hosts_by_team(view.guests).items()
        }
        now, state_dir, contents = time.time(), self._settings.state_dir, memory.encode()

        def write() -> None:
            # Our earlier names go first, since the new name replaces the last in bridge.json.
            for path, content in reversed([*zip(files_in(state_dir), contents, strict=True)]):
                disk.save_private(path, content)
            remotes.write(state_dir, Remotes(members))

        await in_thread(write)
        self._saved = (state, self._files()), now

    def _files(self) -> list[tuple[int, int, int]]:
        """This changes if one of the files that we save is removed, replaced or damaged."""
        state_dir = self._settings.state_dir
        with suppress(OSError):
            found = map(os.stat, (*files_in(state_dir), remotes.path_in(state_dir)))
            return [(each.st_ino, each.st_size, each.st_mtime_ns) for each in found]
        return []

    async def keep_fresh(self) -> None:
        while True:
            await self._heard.wait(_LOOK_EVERY)
            await self.refresh()
            for part, cause in self.faults.items():  # their file may have been removed
                self._reporter.report(part, cause)
            self.presence.show(self.view, self.memory.last_seen, self.faults.get("server"))
            await anyio.sleep(0.1)  # many announcements at once then cause only one refresh

    async def join(self, link: Link) -> None:
        """Learn who is there, and announce ourselves. Raises RefusedError if a name is held."""
        # An announcement with no teams in it would make the others remove their mirrors of ours.
        await self._has_seen_teams.wait()
        bucket, self.stream = await stream.prepare(link)
        # We start from the hosts that we remember. If the server has lost its bucket, those that
        # are asleep would otherwise seem to have left.
        seen = {h: at for h, at in self.memory.last_seen.items() if at > time.time() - FORGET_AFTER}
        found = {host: each for host, each in self.memory.others.items() if host in seen}
        for entry in await stream.entries_in(bucket, link.patience):
            if entry.operation:
                found.pop(entry.key, None)
            elif each := _decoded(entry.key, entry.value or b""):
                found[entry.key] = each
                self.presence.hear(entry.key, entry.value or b"")
                seen[entry.key] = entry.created.timestamp() if entry.created else time.time()
        ours = [host for host, each in found.items() if await self._is_ours(link, each)]
        self._rank_addresses({host: each for host, each in found.items() if host not in ours})
        self.memory.others = {h: each for h, each in found.items() if h not in (*ours, self.host)}
        self.memory.last_seen = {host: seen[host] for host in self.memory.others}
        self._give_up_names_in_use()
        async with self._refreshing:
            self._reconciler.leave_to_their_holders([found[host] for host in ours])
        await self.refresh()
        self._most_bytes = min(link.client.max_payload // 2, _LARGEST_WITH_PRESENCE)
        self._force, self._has_joined, self._announced = False, True, ("", 0)
        if await self._try_to_announce(bucket):
            for former_name in {*ours} - {self.host}:
                await bucket.delete(former_name)
        self.bucket = bucket

    async def _is_ours(self, link: Link, found: Announcement) -> bool:
        """Whether we made this announcement. A copy of our state folder has our instance too."""
        memory, host = self.memory, found.host
        if found.instance != memory.instance or host not in self.own_names:
            return False
        if found.started == memory.past.started:
            return True
        if host != self.host:
            is_earlier = found.started <= memory.past.hosts[host]
            return is_earlier and not await stream.keeps_fetching(link, host)
        if not self._force and await stream.keeps_fetching(link, host):
            raise RefusedError(
                f"another machine runs a copy of this state folder as {host}: stop that one,"
                " or rename this one with --host NAME (or the config's `host`)"
            )
        if found.started > self._last_started > 0:
            cause = (
                f"a bridge has run as {host} since this state folder was last used, so this is a"
                " copy or a backup; the mail that that bridge fetched is in its own inboxes"
            )
            log.warning("state_is_older", cause=cause)
        return True

    def _give_up_names_in_use(self) -> None:
        """Mail under an earlier name of ours belongs to the machine that has that name now."""
        past, others = self.memory.past, self.memory.others
        if past.hosts.keys() & others.keys():
            past.hosts = {host: at for host, at in past.hosts.items() if host not in others}

    async def keep_watching(self) -> None:
        """Hear announcements through JetStream, since a leaf node passes on none of `$KV`."""
        assert self.bucket
        async with stream.watching(self.bucket) as watcher:
            while True:
                with suppress(TimeoutError):
                    if entry := await watcher.updates(presence.ANNOUNCE_EVERY):
                        at = entry.created.timestamp() if entry.created else None
                        self._learn(entry.key, None if entry.operation else entry.value, at)

    def teams_awaited(self) -> list[str]:
        """A line for the log about each team that we name and no other machine shares."""
        others = self.memory.others.values()
        theirs = {team for each in others for team in (*each.teams, *each.named_teams)}
        return [
            f"no other machine has the team {team!r} yet{did_you_mean(team, theirs)}"
            for team in sorted(self.view.announcement.named_teams)
            if not any(each.shares(team) for each in others)
        ]

    def _rank_addresses(self, others: dict[str, Announcement]) -> None:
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

    def _learn(self, host: str, raw: bytes | None, at: float | None = None) -> None:
        """Take in the announcement of `host`. With None, the host has withdrawn it."""
        memory = self.memory
        known = memory.others.get(host)
        heard = _decoded(host, raw) if raw else None
        heard = known if heard == known else heard  # so that `is` tells below if it is news
        if host == self.host:
            if heard and (heard.instance, heard.started) != (memory.instance, memory.past.started):
                self._usurped.ring()
        elif heard and not (
            heard.instance == memory.instance and heard.started <= memory.past.hosts.get(host, -1)
        ):
            # The dict is replaced and not changed, since the reconciler's thread may be reading it.
            memory.others = memory.others if heard is known else memory.others | {host: heard}
            memory.last_seen[host] = at or time.time()
            self.presence.hear(host, raw or b"")
            self._give_up_names_in_use()
        elif raw is None:
            memory.others = {name: each for name, each in memory.others.items() if name != host}
        if heard is not known:
            self._heard.ring()

    async def catch_up_with(self, host: str, version: str) -> None:
        """Fetch the announcement that some mail names, since the mail may have come first."""
        known = self.memory.others.get(host)
        if self.bucket and host not in self.own_names and self._asked_for.get(host) != version:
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
        if self._announced[0] == self.view.announcement.version:
            return self._announced[0]
        return await self._announce(self.bucket)

    async def _try_to_announce(self, bucket: KeyValue) -> bool:
        """A server that is full refuses this too, and only our fetching can make room."""
        try:
            await self._announce(bucket)
            cause = None
        except APIError as error:
            if not stream.is_refusal(error):
                raise
            cause = f"the NATS server does not take this machine's announcement: {cause_of(error)}"
        self.report("announcement", cause)
        return not cause

    async def _announce(self, bucket: KeyValue) -> str:
        def is_due() -> bool:
            version, at = self._announced
            return (
                version != self.view.announcement.version
                or self._announced_presence != self.presence.ours
                or time.monotonic() > at + presence.ANNOUNCE_EVERY
            )

        if is_due():
            async with self._announcing:
                if is_due():
                    ours, told = self.view.announcement, self.presence.ours
                    try:
                        await bucket.put(self.host, self.presence.added_to(ours, self._most_bytes))
                    except APIError:  # a bucket that is nearly full may take the shorter form
                        await bucket.put(self.host, ours.encoded)
                    self._announced = ours.version, time.monotonic()
                    self._announced_presence = told
        return self._announced[0]

    async def say_goodbye(self) -> None:
        """The others then show our members as away at once."""
        if self.bucket:
            last = self.presence.added_to(
                self.view.announcement, self._most_bytes, is_stopping=True
            )
            await self.bucket.put(self.host, last)

    async def keep_announcing(self) -> None:
        """Returns if another machine takes our host name. The next `join` reports that."""
        while self.bucket:
            is_announced = await self._try_to_announce(self.bucket)
            with anyio.move_on_after(_LOOK_EVERY / 4 if is_announced else 2 * _LOOK_EVERY):
                await self._usurped.wait()
                self.bucket = None
                return


def _decoded(host: str, raw: bytes) -> Announcement | None:
    try:
        return Announcement.decode(host, raw)
    except ValueError as error:
        log.warning("announcement_ignored", cause=str(error))
        return None
