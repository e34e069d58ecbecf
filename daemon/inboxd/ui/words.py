"""Pieces of styled text about mail and members. No string is passed to rich as markup."""

import os
import time
from typing import TYPE_CHECKING

from rich.text import Text

from inboxd.values.event import (
    PLAIN,
    URGENT,
    Event,
    is_erased,
    is_progress,
    revocation_of,
    shown_sender,
)
from inboxd.values.protocol import gist, laid_out, needs_verdict
from inboxd.values.steering import timing_of
from inboxd.values.text import one_line, printable, spelt_out
from inboxd.values.times import format_duration, format_timestamp, parse_timestamp

if TYPE_CHECKING:
    from inboxd import DeliveryStory, InboxStatus, Task

_PROGRESS_STYLES = {"done": "green", "dead": "red", "pending": "yellow", "running": "yellow"}
_TASK_STYLES = {
    "waiting": "yellow",
    "working": "green",
    "stalled": "bold red",
    "failed": "bold red",
}
_SENDER_STYLES = ("cyan", "green", "blue", "magenta")
_DEEPEST = 12  # levels of indentation; a long thread would otherwise run off the screen


def line(*parts: str | tuple[str, str]) -> Text:
    """Pieces of text, each with or without a style."""
    text = Text()
    for part in parts:
        words, style = (part, None) if isinstance(part, str) else part
        text.append(printable(words), style)
    return text


def age(seconds: float | None) -> str:
    return "-" if seconds is None else format_duration(seconds)


def clock(timestamp: str | None) -> str:
    """Local time, with the date unless it is today's."""
    if (moment := parse_timestamp(timestamp)) is None:
        return "--:--:--"
    local = time.localtime(moment)
    return time.strftime(
        "%H:%M:%S" if local[:3] == time.localtime()[:3] else "%Y-%m-%d %H:%M", local
    )


def sender(event: Event, width: int) -> tuple[str, str]:
    name = one_line(shown_sender(event), width) or "?"
    return name, _SENDER_STYLES[sum(map(ord, event.sender[:40])) % len(_SENDER_STYLES)]


def heading(event: Event) -> Text:
    return line(
        (f"{clock(event.timestamp)} {event.id} ", "dim"),
        sender(event, 40),
        " → ",
        (one_line(event.member), "bold"),
        (f"@{one_line(event.team)}", "dim"),
    )


def route(event: Event, with_team: bool = False) -> Text:
    team = f"@{one_line(event.team, 16)}" * with_team, "dim"
    return line(sender(event, 16), " → ", (one_line(event.member, 16), "bold"), team, "  ")


def task_state(task: "Task") -> list[tuple[str, str]]:
    """Its state and its age, each in a column."""
    sent_at = parse_timestamp(task.timestamp)
    waited = age(sent_at and time.time() - sent_at)
    return [(f"{task.state:9}", _TASK_STYLES.get(task.state, "dim")), (f"{waited:>4}  ", "dim")]


def outcome(task: "Task") -> str:
    """The start of its answer, or else why it has none, or else its latest progress."""
    if task.answer:
        return f"answer: {gist(task.answer)}"
    if task.last_words:
        return f"{task.cause}; its last words: {one_line(task.last_words, 200)}"
    return task.cause or (f"progress: {gist(task.progress)}" if task.progress else "")


def kind(event: Event) -> tuple[str, str]:
    style = "bold yellow" if event.type.endswith("_request") else "yellow"
    not_before, expires_at = (each and clock(format_timestamp(each)) for each in timing_of(event))
    labels = (
        "erased" if is_erased(event) else revocation_of(event),
        "task" if event.is_task else "progress" if is_progress(event) else None,
        event.priority,
        not_before and f"after {not_before}",
        expires_at and f"until {expires_at}",
    )
    marks = f"[{marks}] " if (marks := ", ".join(each for each in labels if each)) else ""
    text = marks + ("" if event.type == PLAIN else f"{event.type} ")
    return text, "bold red" if event.priority == URGENT else style if text else ""


def branch(depth: int) -> str:
    return "  " * (min(depth, _DEEPEST) - 1) + "└ " if depth else ""


def whereabouts(host: str, last_seen: str | None) -> str:
    moment = parse_timestamp(last_seen)
    return f"on {host}" + ("" if moment is None else f", seen {age(time.time() - moment)} ago")


def brief(event: Event) -> Text:
    # A request's summary is left out, since its sender could use it to hide what is asked for.
    summary = "" if needs_verdict(event) else one_line(event.summary or "", 80)
    return line(kind(event), (summary and f"{summary} · ", "bold"), gist(event, 300))


def doing(inbox: "InboxStatus") -> tuple[str, str]:
    words, style = state(inbox)
    if inbox.state == "busy" and (ids := inbox.working_on):
        words += f" on {ids[0]}" + (f" +{len(ids) - 1}" if ids[1:] else "")
    return words + (f", {whereabouts(inbox.host, inbox.last_seen)}" if inbox.host else ""), style


def folder(inbox: "InboxStatus") -> str:
    home, path = os.path.expanduser("~/"), inbox.folder or ""
    is_at_home = not inbox.host and f"{path}/".startswith(home)
    return f"~{path[len(home) - 1 :]}" if is_at_home else path


def workplace(inbox: "InboxStatus") -> str:
    """Such as `codex in ~/shop (main)`."""
    where = inbox.folder and f"in {folder(inbox)}"
    return " ".join(filter(None, (inbox.agent, where, inbox.branch and f"({inbox.branch})")))


def state(inbox: "InboxStatus") -> tuple[str, str]:
    if inbox.state == "blocked":
        return f"blocked: {inbox.reason}", "bold red"
    if inbox.state == "busy":
        return "busy" + ("" if inbox.busy_for is None else f" {age(inbox.busy_for)}"), "green"
    moment = parse_timestamp(inbox.last_active)
    active = "" if moment is None else f" {age(time.time() - moment)}"
    is_trouble = inbox.state == "retrying" or (inbox.state == "unattended" and inbox.unread)
    if inbox.state == "unattended":
        active = active and f", active{active} ago"
    return state_name(inbox.state) + active, "yellow" if is_trouble else "dim"


def state_name(state: str) -> str:
    return "not running" if state == "unattended" else state


def progress(delivery: "DeliveryStory") -> tuple[str, str]:
    """A delivery stays `running` in the journal when its process is killed."""
    is_cut_short = delivery.state == "running" and not delivery.running
    words = "cut short" if is_cut_short else delivery.state.replace("_", " ")
    return words, _PROGRESS_STYLES.get(delivery.state, "dim")


def parts_of(event: Event) -> list[tuple[str, str]]:
    """The whole message as pairs of label and text, with invisible characters spelt out."""
    parts = [("summary", event.summary)] if event.summary else []
    return [
        (one_line(spelt_out(label), 100), spelt_out(text))
        for label, text in parts + laid_out(event)
    ]
