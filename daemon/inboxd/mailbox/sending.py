"""Writing a new message, or the answer to one, into an inbox."""

import time
import uuid

from inboxd.mailbox import doorbell, inbox, listing, lookup, receipts, speakers
from inboxd.mailbox.aliases import Aliases
from inboxd.mailbox.document import decode_entry
from inboxd.mailbox.inbox import load_settled
from inboxd.mailbox.settings import Limits, Settings
from inboxd.values.address import Inbox, is_our_name
from inboxd.values.entry import Entry, fingerprint, message_id, require_within_limit
from inboxd.values.errors import NotFoundError, TeamNotFoundError, UsageError
from inboxd.values.event import (
    FROM_TEAM,
    HOPS,
    OWN_ID,
    PRIORITY,
    QUIET,
    THREAD,
    Event,
    for_auto_reply,
    for_reply_to,
    inbox_of,
    make_event,
    other_team_of,
)
from inboxd.values.jsontext import encode_json
from inboxd.values.times import format_timestamp


def compose(sender: str, keys: Entry, limits: Limits, *, read: bool = False) -> bytes:
    """An entry that Claude Code accepts. `keys` holds `text`; those that are None are left out.

    Inside a handler it joins the thread of the mail that is being handled, one hop further on.
    """
    if origin := receipts.current_origin():
        hops = max(origin.hops, keys.get(HOPS) or 0) + 1
        keys = keys | {THREAD: keys.get(THREAD) or origin.thread, HOPS: hops}
    for key in ("text", "summary"):
        value = keys.get(key)
        if not isinstance(value, str) and (value is not None or key == "text"):
            raise UsageError(f"{key} must be a string, not {type(value).__name__}")
    require_within_limit(keys, limits.max_text_bytes)
    return encode_json(
        {
            "from": sender,
            **{key: value for key, value in keys.items() if value is not None and key != OWN_ID},
            "timestamp": format_timestamp(time.time()),
            OWN_ID: keys.get(OWN_ID) or str(uuid.uuid4()),
            "read": read,
        }
    )


def post(recipient: Inbox, source: bytes, settings: Settings) -> Event:
    inbox.append(recipient, [source], settings)
    receipts.note_sent()
    if (event := event_for(recipient, source)).is_task:
        doorbell.leave_card(settings.state_dir, recipient)
    return event


def event_for(recipient: Inbox, source: bytes) -> Event:
    entry = decode_entry(source)
    return make_event(recipient, message_id(recipient, fingerprint(entry)), entry)


def inbox_of_sender(event: Event, settings: Settings) -> Inbox:
    root, team = event.root, event.team
    if other := other_team_of(event):
        if not (found := lookup.find_team_near(settings.roots, root, other)):
            raise TeamNotFoundError(
                f"cannot reply to {event.id}: it is from the team {other!r}, which is not in"
                f" {' or '.join(dict.fromkeys((root, *settings.roots)))}"
            )
        root, team = found
    elif not listing.is_team(inbox_of(event).team_folder):
        raise TeamNotFoundError(f"cannot reply to {event.id}: team {event.team!r} is gone")
    name = event.sender.removesuffix(f"@{other or team}")
    try:
        inbox = lookup.find_member(root, team, name)
    except (NotFoundError, UsageError):
        if not is_our_name(name):
            raise NotFoundError(f"cannot reply to {event.id}: its sender has no inbox") from None
        inbox = Inbox(root, team, name)  # an outsider wrote, so this is no typo
    return Aliases(settings.roots).name_of(inbox)


def post_reply(event: Event, keys: Entry, settings: Settings) -> Event:
    speakers.require(speakers.Deed.ANSWER, inbox_of(event))
    recipient = inbox_of_sender(event, settings)
    keys = keys | for_reply_to(event) | {FROM_TEAM: event.team if other_team_of(event) else None}
    # Unread, an answer to oneself would be handled and answered in its turn, for ever.
    source = compose(event.member, keys, settings.limits, read=recipient == inbox_of(event))
    return post(recipient, source, settings)


def has_arrived(recipient: Inbox, msg_id: str, settings: Settings) -> bool:
    """Whether the message with this own id is in that inbox or its archive."""
    from inboxd.mailbox import archive  # `send` is spared it

    if (wanted := msg_id.encode()) in load_settled(recipient, settings.limits).document.data:
        return True
    return any(archive.read_backwards(recipient, wanted))


def post_note(event: Event, text: str, settings: Settings, *, is_quiet: bool) -> None:
    """Write to its sender, in its member's name and its thread. It is no answer, and gets none."""
    keys = for_auto_reply(str(uuid.uuid4()), []) | {
        "text": text,
        THREAD: event.thread,
        PRIORITY: QUIET if is_quiet else None,
        FROM_TEAM: event.team if other_team_of(event) else None,
    }
    if event.sender_address != event.address:
        post(
            inbox_of_sender(event, settings), compose(event.member, keys, settings.limits), settings
        )
