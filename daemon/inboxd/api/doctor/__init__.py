"""Finding what keeps mail from arriving, and mending what is safe to mend."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Unpack

from inboxd.api import help
from inboxd.api.bridge_config import configured_bridge
from inboxd.api.check import check_hooks
from inboxd.api.doctor.finding import Check, Finding
from inboxd.api.doctor.journal import check_journal
from inboxd.api.doctor.root import check_access, check_events
from inboxd.api.doctor.team import check_team
from inboxd.api.oneshot import after_scan
from inboxd.api.twins import twin
from inboxd.handlers.hooks import load_config
from inboxd.mailbox import listing
from inboxd.mailbox.readers import overlooked_teams
from inboxd.mailbox.settings import (
    CLAUDE_ROOT,
    Settings,
    Where,
    absolute,
    find_config,
    resolve_despite_errors,
)
from inboxd.values.address import inboxes_folder
from inboxd.values.errors import ConfigError, FileError, InboxdError


@help.explained(
    fix="Clear leftover locks and salvage damaged inboxes; those findings come back `fixed`."
)
def doctor(*, fix: bool = False, **where: Unpack[Where]) -> list[Finding]:
    """Check the config, the roots and the journal. No findings means that all is well."""
    findings = []
    for finding, repair in _checks(where):
        try:
            findings.append(
                replace(finding, remedy=repair(), fixed=True) if fix and repair else finding
            )
        except InboxdError as error:
            findings.append(replace(finding, remedy=f"Could not fix it: {error}."))
    return findings


def _checks(where: Where) -> Iterator[Check]:
    try:
        configured, hooks = load_config(where)
        configured_bridge(configured, check_hooks(configured, hooks))
    except ConfigError as error:
        path = find_config(where.get("config")) or ""
        problem = str(error).removeprefix(f"{path}: ")
        yield Finding("bad_config", path, problem, "Correct it, then: inboxd run --check"), None
    settings = resolve_despite_errors(where)
    if overlooked := overlooked_teams(settings.roots):
        remedy = "Add it to `roots` in the config, or unset CLAUDE_CONFIG_DIR."
        yield Finding("overlooked_teams", absolute(CLAUDE_ROOT), f"{overlooked}.", remedy), None
    for root in settings.roots:
        yield from _check_root(root, settings)
    try:
        yield from ((finding, None) for finding in after_scan(settings, (), check_journal))
    except InboxdError as error:
        remedy = "Free some space, correct its permissions, or use another --state-dir."
        yield Finding("journal", settings.state_dir, str(error), remedy), None


def _check_root(root: str, settings: Settings) -> Iterator[Check]:
    if not os.path.isdir(root):
        if os.path.lexists(root):
            yield Finding("unreadable", root, "This root is not a folder.", "Name another."), None
        return
    try:
        teams = listing.all_teams([root])
    except FileError as error:
        yield Finding("unreadable", root, str(error), "Correct its permissions."), None
        return
    open_root = list(check_access(root))
    yield from open_root
    if not settings.poll:
        yield from check_events(root)
    for _, team in teams:
        if not open_root:
            folder = f"{root}/{team}"
            yield from list(check_access(folder)) or check_access(inboxes_folder(folder))
        yield from check_team(root, team, settings.limits)


adoctor = twin(doctor)
