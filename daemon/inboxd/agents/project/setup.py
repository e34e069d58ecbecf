"""`inboxd init`: tying a project to a team and setting its agents up, and undoing that.

A run is one transaction. In a draft it takes out what the last run added, and adds what is needed
now, so it also mends and upgrades. It then records what it is about to write, and writes what
differs. An agent that cannot be set up raises an error, and its part of the draft is dropped.
"""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

import inboxd
from inboxd import InboxdError, RefusedError
from inboxd.agents.calls import Json
from inboxd.agents.clients import CLIENTS
from inboxd.agents.clients.base import HOOK_NEEDS, MCP_COMMAND, FileChange, Site, version_of
from inboxd.agents.project import changes
from inboxd.agents.project.changes import FileDraft, real
from inboxd.agents.project.documents import LINES, meaning
from inboxd.agents.project.ties import (
    GIT,
    KEPT_VARIABLES,
    birthplace_line,
    leave_word,
    load,
    make_team,
    moved_here,
    relocated,
    using,
)
from inboxd.agents.terminal.folder import LONGEST_PATH, text_of
from inboxd.mailbox import projects
from inboxd.mailbox.projects import Projects, Tie
from inboxd.runtime.disk import naming, save_private


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Keeps other runs off the list of projects at `path`."""
    with naming(path, "write"):
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        (lock := FileLock(f"{path}.lock", mode=0o600)).acquire()
    try:
        yield
    finally:
        lock.release()


def unserved_versions(agents: Sequence[str]) -> dict[str, str]:
    """Why each of these agents is one that we must leave alone. Our files could break it."""
    programs = {agent: program for agent in agents if (program := shutil.which(agent))}
    with ThreadPoolExecutor() as pool:  # some take seconds to say
        versions = dict(zip(programs, pool.map(version_of, programs.values()), strict=True))
    return {
        agent: f"it is version {version}, and inboxd knows only those like {CLIENTS[agent].tried}"
        for agent, version in versions.items()
        if version and not CLIENTS[agent]().tried_like(version)
    }


def _of(agent: str, records: Iterable[Json]) -> list[Json]:
    return [each for each in records if each["agent"] == agent]


def _not_of(agent: str, records: Iterable[Json]) -> list[Json]:
    return [each for each in records if each["agent"] != agent]


def _replacing(ties: Projects, old: Tie, new: Tie) -> Projects:
    return ties._replace(projects=[new if each is old else each for each in ties.projects])


class Setup:
    """One transaction. Nothing is written before `carry_out`."""

    def __init__(self, path: str) -> None:
        self._path, self._earlier = path, load(path)
        self.ties = self._earlier
        project_records = (each for tie in self.ties.projects for each in tie.changes)
        self.draft = FileDraft([*self.ties.changes, *project_records])
        self.failures: dict[str, str] = {}  # why each agent that cannot be set up cannot
        self.notes: list[str] = []
        self._tied: Tie | None = None

    def site(self, agent: str, ties: Sequence[Tie]) -> Site:
        return Site(
            shutil.which(agent), self.ties.sessions,
            [*MCP_COMMAND, "--agent", agent, "--projects", self._path],
            [each for tie in ties for each in tie.worktrees], any(t.approvals_to for t in ties),
            self.draft.text,
            lambda path: meaning(path, self.draft.text(path)),
            lambda path: meaning(path, changes.mended(path, self.draft.found(path))),
        )  # fmt: skip

    def init(self, tie: Tie, earlier: Tie | None) -> Tie:
        """`tie.agents` are those that are wanted. In the result, they are those that are set up."""
        was_set_up, wanted = earlier.agents if earlier else [], tie.agents
        self._take_in(tie, earlier)
        unserved = unserved_versions(wanted)
        for agent in CLIENTS:
            if agent in wanted or agent in was_set_up or _of(agent, self._tie.changes):
                ties, notes = self.ties, list(self.notes)
                try:
                    with self.draft.all_or_nothing():
                        if agent in unserved:
                            raise RefusedError(unserved[agent])
                        self._renew(agent, tie.homes[agent] if agent in wanted else [])
                except InboxdError as error:
                    self.ties, self.notes, self.failures[agent] = ties, notes, str(error)
                    self._only_mend(_of(agent, self._tie.changes))
        agents = self._tie.agents
        left_out = {agent: why for agent, why in self.failures.items() if agent not in agents}
        self._update(left_out=left_out)
        if earlier and self.failures.keys() & agents:  # those still run the earlier installation
            self._update(needs=list(dict.fromkeys([*HOOK_NEEDS, *earlier.needs])))
        self._exclude_from_git(self._tie)
        self._exclude_shared_from_git()
        return self._tie

    @property
    def _tie(self) -> Tie:
        assert self._tied, "call init() first"
        return next(each for each in self.ties.projects if each.folder == self._tied.folder)

    def _update(self, **fields: Any) -> None:
        self.ties = _replacing(self.ties, self._tie, self._tie._replace(**fields))

    def _take_in(self, tie: Tie, earlier: Tie | None) -> None:
        """List the project with its new choices, and with its agents as they were."""
        listed, sessions = list(self.ties.projects), self.ties.sessions
        # Every project's hooks have this folder's path, so it moves only with the last of them.
        if all(each is earlier for each in listed):
            with using(tie.variables):
                sessions = f"{inboxd.settings().state_dir}/sessions"
        if len(os.fsencode(sessions)) + len("/") + projects.KEY_LENGTH > LONGEST_PATH:
            raise RefusedError(
                f"{sessions} is too long a path for sockets: use another --state-dir"
            )
        self._tied = tie._replace(
            agents=[], homes={}, needs=list(HOOK_NEEDS), layout=projects.LAYOUT
        )
        if earlier:
            place, was = listed.index(earlier), relocated(earlier, tie.folder)
            self._earlier = _replacing(self.ties, earlier, was)
            listed[place] = self._tied._replace(
                agents=was.agents, homes=was.homes, changes=was.changes
            )
        else:
            listed.append(self._tied)
        self.ties = self.ties._replace(projects=listed, sessions=sessions, needs=list(HOOK_NEEDS))

    def _renew(self, agent: str, homes: Sequence[str]) -> None:
        """Set the agent up with these folders of its own, or with none take it out. Or raise."""
        tie, client, others = self._tie, CLIENTS[agent](), set(self.draft.changed())
        self._update(
            agents=[each for each in CLIENTS if (homes if each == agent else each in tie.agents)],
            homes={name: each for name, each in {**tie.homes, agent: homes}.items() if each},
        )
        stale = {*client.path_variables} - {*KEPT_VARIABLES}  # `homes` has taken their place
        self._update(variables={k: v for k, v in tie.variables.items() if k not in stale})
        self.draft.undo(old := _of(agent, tie.changes))
        self._renew_shared(agent, homes)
        records, site = [], self.site(agent, [tie])
        for change in client.set_up_project(site) if homes else ():
            self._require_the_projects_own(change.path, homes)
            records += self._make(agent, change, old)
        for home in homes:
            for change in client.trust_project(site, Path(home)):
                records += self._make(agent, change, old)
        self._update(changes=[*_not_of(agent, tie.changes), *records])
        for path in self.draft.changed():
            if path not in others and (cause := self.draft.obstacle(path)):
                raise RefusedError(cause)

    def _make(self, agent: str, change: FileChange, old: Sequence[Json] = ()) -> list[Json]:
        records = [each | {"agent": agent} for each in self.draft.make(change)]
        if change.otherwise and (cause := self.draft.obstacle(change.path)):
            self.draft.put(change.path, self.draft.found(change.path))
            if (note := f"Left alone, since {cause}. {change.otherwise}") not in self.notes:
                self.notes.append(note)
            return [e for e in old if e["path"] == str(change.path) and not change.is_a_repair]
        return records

    def _require_the_projects_own(self, path: Path, homes: Sequence[str]) -> None:
        """Through a link, a change would reach the folders that share the file."""
        others = (t for t in self.ties.projects if t is not self._tie)
        theirs = {real(each["path"]) for tie in others for each in tie.changes}
        if real(path) in theirs or (real(path) != path and real(path).parent in map(real, homes)):
            raise RefusedError(f"{path} is also {real(path)}, which is not this project's alone")

    def _renew_shared(self, agent: str, to_make: Sequence[str] = ()) -> None:
        """The files in an agent's own folders serve all projects. A removed folder stays so."""
        self.draft.undo(_of(agent, self.ties.changes))
        using_it = [tie for tie in self.ties.projects if agent in tie.agents]
        site = self.site(agent, using_it)
        records: list[Json] = []
        for home in dict.fromkeys(each for tie in using_it for each in tie.homes[agent]):
            if home in to_make or os.path.isdir(home):
                planned = CLIENTS[agent]().set_up_user(site, Path(home))
                self._require_free([each for each in planned if each.keys is None])
                records += (record for each in planned for record in self._make(agent, each))
        self.ties = self.ties._replace(changes=[*_not_of(agent, self.ties.changes), *records])

    def _require_free(self, own_files: Sequence[FileChange]) -> None:
        """A file in the place of ours, with no record, may be the user's or another list's."""
        texts = {each.path: self.draft.text(each.path) for each in own_files}
        in_the_way = [
            e.path for e in own_files if texts[e.path] not in (None, text_of(e.content or ""))
        ]
        lists = re.findall(r'"--projects",\s*"([^"]+)"', "".join(filter(None, texts.values())))
        if others := [e for e in lists if os.path.exists(e) and real(e) != real(self._path)]:
            raise RefusedError(
                f"its settings serve the projects in {others[0]}, and not those in {self._path};"
                " XDG_CONFIG_HOME must be the same for all"
            )
        if in_the_way and not lists:
            raise RefusedError(f"{in_the_way[0]} is there already, and inboxd did not write it")

    def _only_mend(self, records: Sequence[Json]) -> None:
        """An agent that cannot be set up again must still get its swallowed keys back."""
        for path in (Path(each["path"]) for each in records):
            with suppress(InboxdError):
                self.draft.put(path, changes.mended(path, text := self.draft.text(path)))
                if self.draft.obstacle(path):
                    self.draft.put(path, text)

    def _exclude(self, old: Sequence[Json], lines: dict[Path, list[str]]) -> list[Json]:
        self.draft.undo(old)
        otherwise = "So `git status` shows inboxd's files: do not commit them."
        planned = (
            FileChange(p, keys={LINES: each}, otherwise=otherwise) for p, each in lines.items()
        )
        return [record for each in planned for record in self._make(GIT, each, old)]

    def _exclude_from_git(self, tie: Tie) -> None:
        records = _not_of(GIT, tie.changes)
        inside = tuple(f"{each}/" for each in tie.worktrees)
        lines = changes.excluding(e["path"] for e in records if e["path"].startswith(inside))
        if top := projects.top_of(tie.worktrees[0]):
            lines.setdefault(changes.exclude_file(top), []).insert(0, birthplace_line(tie.folder))
        self._update(changes=[*records, *self._exclude(_of(GIT, tie.changes), lines)])

    def _exclude_shared_from_git(self) -> None:
        """An agent's own folder may be in a repository of dotfiles."""
        records = _not_of(GIT, self.ties.changes)
        lines = changes.excluding(each["path"] for each in records if each["before"] is None)
        excluded = self._exclude(_of(GIT, self.ties.changes), lines)
        self.ties = self.ties._replace(changes=[*records, *excluded])

    def follow(self, folder: str) -> Tie | None:
        """The project that has moved to `folder`, if one has. It is listed there from now on."""
        if not (gone := moved_here(folder, self.ties.projects, None)):
            return None
        self.ties = self._earlier = _replacing(self.ties, gone, tie := relocated(gone, folder))
        return tie

    def undo(self, ties: Sequence[Tie]) -> None:
        self.ties = self.ties._replace(projects=[t for t in self.ties.projects if t not in ties])
        for tie in reversed(ties):
            self.draft.undo(tie.changes)
        for agent in CLIENTS:
            if not self.ties.projects or any(agent in tie.agents for tie in ties):
                self._renew_shared(agent)
        self._exclude_shared_from_git()
        if not self.ties.projects:
            for path in (path for each in CLIENTS.values() for path in each().files_of_a_launch()):
                folders = (str(each) for each in path.parents if "inboxd" in each.parts[-2:])
                self.draft.remove(path, folders)

    def carry_out(self) -> list[str]:
        """Returns the files that have changed.

        Until all is written, the list has the old records and the new, so a kill loses neither.
        """
        for cause in filter(None, map(changes.why_unwritable, self.draft.changed())):
            raise RefusedError(f"{cause}, so nothing was changed")
        before = changes.read(Path(self._path))
        self._save(_with_both(self._earlier, self.ties))
        try:
            if self._tied:
                make_team(self._tied)
            self.draft.write()
        except BaseException:
            with suppress(InboxdError, OSError):  # the list as it stands can undo what is left
                if self.draft.is_untouched():
                    self._put_list(before)
            raise
        for tie in self._earlier.projects:
            if all(tie.team != each.team for each in self.ties.projects):
                leave_word(tie)
        self._save(self.ties)
        has_list_changed = changes.read(Path(self._path)) != before
        return [*map(str, self.draft.changed()), *[self._path] * has_list_changed]

    def _put_list(self, text: str | None) -> None:
        if text is None:
            with naming(self._path, "remove"):
                Path(self._path).unlink(missing_ok=True)
        else:
            save_private(self._path, os.fsencode(text))

    def _save(self, ties: Projects) -> None:
        self._put_list(projects.encode(ties).decode() if ties.projects else None)


def _with_both(old: Projects, new: Projects) -> Projects:
    def both(first: list[Json], second: list[Json]) -> list[Json]:
        return [*(each for each in first if each not in second), *second]

    by_folder = {tie.folder: tie for tie in old.projects}
    for tie in new.projects:
        earlier = by_folder.get(tie.folder, tie)
        by_folder[tie.folder] = tie._replace(changes=both(earlier.changes, tie.changes))
    return new._replace(projects=list(by_folder.values()), changes=both(old.changes, new.changes))
