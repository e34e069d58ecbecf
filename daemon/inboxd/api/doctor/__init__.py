"""Finding what keeps mail from arriving, and mending what is safe to mend."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Unpack

from inboxd.api.check import check_hooks
from inboxd.api.doctor.finding import Check, Finding
from inboxd.api.doctor.root import check_access, check_events
from inboxd.api.doctor.team import check_team
from inboxd.api.oneshot import after_scan, journal_trouble
from inboxd.api.twins import twin
from inboxd.engine.core import Core
from inboxd.handlers.hooks import load_config
from inboxd.journal import reports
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
        yield from after_scan(settings, (), _check_deliveries)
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


def _check_deliveries(core: Core) -> list[Check]:
    overview, path, findings = reports.overview(core.journal), core.journal.path, []
    for cause in journal_trouble(core):
        remedy = "Continue or end that process; the mail then goes ahead by itself."
        findings.append(Finding("journal_locked", path, f"Delivery waits: {cause}.", remedy))
    for subscription, cause in overview.held.items():
        problem = f"{overview.subscriptions[subscription].label!r} cannot deliver: {cause}."
        remedy = "Mend that; the mail then goes ahead by itself."
        findings.append(Finding("held_deliveries", path, problem, remedy))
    dead = Counter[str]()
    for count in overview.counts:
        dead[overview.subscriptions[count.subscription].label] += count.dead
    for label, number in (+dead).items():
        problem = f"{label!r} has {counted(number, 'dead delivery', 'dead deliveries')}."
        remedy = f"See inboxd log --dead, then: inboxd retry --name {shlex.quote(label)}"
        findings.append(Finding("dead_deliveries", path, problem, remedy))
    return [(finding, None) for finding in findings]


adoctor = twin(doctor)
