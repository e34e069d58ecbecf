"""`doctor`: every problem, with the slow checks of the config, the projects and the files."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Unpack

from inboxd.api import calls
from inboxd.api.calls import twin
from inboxd.api.oneshot import after_scan
from inboxd.engine.core import Core
from inboxd.engine.shell import mistake_in, obstacle_of
from inboxd.health.inspection import check_journal, check_room, check_root
from inboxd.health.members import REASONS
from inboxd.health.problems import UNREADABLE, Problem, problems
from inboxd.journal import locks, reports
from inboxd.mailbox import projects, remotes
from inboxd.mailbox.readers import overlooked_teams
from inboxd.mailbox.settings import (
    CLAUDE_ROOT,
    Where,
    absolute,
    find_config,
    projects_file,
    resolve_despite_errors,
)
from inboxd.service.check import check_hooks
from inboxd.service.config import companions_of
from inboxd.service.hooks import load_config
from inboxd.values.address import EVERYONE
from inboxd.values.errors import ConfigError, InboxdError, missing_extra


@dataclass(frozen=True)
class Finding:
    kind: str
    file: str
    problem: str
    remedy: str
    fixed: bool = False


@calls.explained(
    fix="Clear leftover locks and salvage damaged inboxes; those findings come back `fixed`."
)
def doctor(*, fix: bool = False, **where: Unpack[Where]) -> list[Finding]:
    """Check the config, the roots and the journal. No findings means that all is well."""
    findings = []
    for each in _all_problems(where):
        remedy, is_fixed = each.remedy, False
        try:
            if fix and each.repair:
                remedy, is_fixed = each.repair(), True
        except InboxdError as error:
            remedy = f"Could not fix it: {error}."
        findings.append(Finding(each.kind, each.subject, _sentence(each.cause), remedy, is_fixed))
    return findings


adoctor = twin(doctor)


def _sentence(cause: str) -> str:
    """A cause may begin with an address or a path, whose case must stay."""
    starts_with_a_word = cause.partition(" ")[0].isalpha()
    sentence = cause[0].upper() + cause[1:] if starts_with_a_word else cause
    return sentence if sentence.endswith((".", "?")) else f"{sentence}."


def _all_problems(where: Where) -> Iterator[Problem]:
    yield from _of_the_config(where)
    yield from _of_projects()
    settings = resolve_despite_errors(where)
    if overlooked := overlooked_teams(settings.roots):
        remedy = "Add it to `roots` in the config, or unset CLAUDE_CONFIG_DIR."
        yield Problem("overlooked_teams", absolute(CLAUDE_ROOT), overlooked, remedy)
    for root in settings.roots:
        yield from check_root(root, settings)
    for folder in (settings.state_dir, *settings.roots):
        yield from check_room(folder)
    try:
        yield from after_scan(settings, (), check_journal)
        # Every inbox is scanned, since no process may have seen the mail that waits.
        yield from after_scan(settings, [EVERYONE], _not_found_above)
    except InboxdError as error:
        remedy = "Free some space, correct its permissions, or use another --state-dir."
        yield Problem("journal", settings.state_dir, str(error), remedy)


def _not_found_above(core: Core) -> list[Problem]:
    """A bridge that is stopped or at fault is one finding, and not one for each remote member."""
    found = problems(core, reports.overview(core.journal))
    if any(each.kind == remotes.FAULT_KIND for each in found):
        found = [each for each in found if each.remedy != REASONS["away"][1]]
    return [each for each in found if each.kind not in (UNREADABLE, "disk_full")]


def _of_the_config(where: Where) -> Iterator[Problem]:
    path = find_config(where.get("config")) or ""
    try:
        settings, hooks = load_config(where)
        companions = companions_of(settings, check_hooks(settings, hooks))
    except ConfigError as error:
        cause = str(error).removeprefix(f"{path}: ")
        yield Problem("bad_config", path, cause, "Correct it, then: inboxd run --check")
        return
    for each in companions:  # a bridge that has stopped is among the `problems`
        if each.kind != remotes.FAULT_KIND and not locks.is_running(settings.state_dir, each.kind):
            remedy = "Start the service, or have it reload: inboxd service install, or inboxd run"
            yield Problem("not_running", path, f"the {each.kind} is not running", remedy)
    for hook in hooks:
        if mistake := mistake_in(hook, settings):
            cause = f"hook {hook.name!r}: {mistake}"
            yield Problem("bad_config", path, cause, "Correct it, then: inboxd run --check")
        if obstacle := obstacle_of(hook):
            cause = f"the hook {hook.name!r} cannot start its agent: {obstacle}"
            yield Problem("agent", path, cause, "Mend that, then: inboxd run --check")


def _of_projects() -> Iterator[Problem]:
    path = projects_file()
    try:
        if not projects.read(path).projects:
            return
        if not all(map(find_spec, ("websockets", "tomlkit"))):
            remedy = f"{missing_extra('That', 'mcp')}."
            yield Problem("project", path, "the projects cannot be checked", remedy)
            return
        from inboxd.agents.project.checkup import troubles  # it needs that extra

        yield from troubles(path)
    except ConfigError as error:
        yield Problem("project", path, str(error), "inboxd init")
