"""Finding what keeps mail from arriving, and mending what is safe to mend."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Unpack

from inboxd.api.doctor.finding import Check, Finding
from inboxd.api.doctor.root import check_access, check_events
from inboxd.api.doctor.team import check_team
from inboxd.api.oneshot import in_session
from inboxd.api.status import check_hooks
from inboxd.api.twins import twin
from inboxd.engine.journal import deliveries, owners, subscriptions
from inboxd.engine.session import Session
from inboxd.handlers.hooks import load_config
from inboxd.mailbox import lookup
from inboxd.mailbox.settings import Settings, Where, find_config, resolve
from inboxd.values.address import inboxes_folder
from inboxd.values.errors import ConfigError, FileError, InboxdError
from inboxd.values.text import counted


def doctor(*, fix: bool = False, **where: Unpack[Where]) -> list[Finding]:
    """Check the config, the roots and the journal. No findings means that all is well.

    `fix` clears leftover locks and salvages damaged inboxes; those findings come back `fixed`.
    """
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
        check_hooks(*load_config(where))
    except ConfigError as error:
        path = find_config(where.get("config")) or ""
        problem = str(error).removeprefix(f"{path}: ")
        yield Finding("bad_config", path, problem, "Correct it, then: inboxd run --check"), None
    try:
        settings = resolve(where)
    except ConfigError:
        settings = resolve(where, keys={})
    for root in settings.roots:
        yield from _check_root(root, settings)
    try:
        yield from in_session(settings, (), _check_deliveries)
    except InboxdError as error:
        remedy = "Free some space, correct its permissions, or use another --state-dir."
        yield Finding("journal", settings.state_dir, str(error), remedy), None


def _check_root(root: str, settings: Settings) -> Iterator[Check]:
    if not os.path.isdir(root):
        if os.path.lexists(root):
            yield Finding("unreadable", root, "This root is not a folder.", "Name another."), None
        return
    try:
        teams = lookup.all_teams([root])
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


def _check_deliveries(session: Session) -> list[Check]:
    with session.journal.transaction(write=False) as db:
        stored = {each.id: each for each in subscriptions.stored(db)}
        held = deliveries.held_by_fault(db)
        dead = Counter(row.subscription for row in deliveries.open_ones(db) if row.state == "dead")
    checks: list[Check] = []
    for subscription, cause in held.items():
        if owners.is_alive(session.journal.folder, stored[subscription].owner):
            problem = f"{stored[subscription].label!r} cannot deliver: {cause}."
            remedy = "Mend that; the mail then goes ahead by itself."
            checks.append((Finding("held_deliveries", session.journal.path, problem, remedy), None))
    for subscription, count in dead.items():
        label = stored[subscription].label
        problem = f"{label!r} has {counted(count, 'dead delivery', 'dead deliveries')}."
        remedy = f"See inboxd log --dead, then: inboxd retry --name {shlex.quote(label)}"
        checks.append((Finding("dead_deliveries", session.journal.path, problem, remedy), None))
    return checks


adoctor = twin(doctor)
