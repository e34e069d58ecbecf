"""Writing the answer to a message."""

from inboxd.mailbox import archive, listing, lookup
from inboxd.mailbox.aliases import Aliases
from inboxd.mailbox.inbox import load_settled
from inboxd.mailbox.sending import compose, post
from inboxd.mailbox.settings import Settings
from inboxd.values.address import Inbox, is_our_name
from inboxd.values.entry import Entry
from inboxd.values.errors import NotFoundError, TeamNotFoundError, UsageError
from inboxd.values.event import Event, inbox_of
from inboxd.values.lineage import hops_of, own_id, thread_of


def inbox_of_sender(event: Event, settings: Settings) -> Inbox:
    if not listing.is_team(inbox_of(event).team_folder):
        raise TeamNotFoundError(f"cannot reply to {event.id}: team {event.team!r} is gone")
    name = event.sender.removesuffix(f"@{event.team}")
    try:
        inbox = lookup.find_member(event.root, event.team, name)
    except (NotFoundError, UsageError):
        if not is_our_name(name):
            raise NotFoundError(f"cannot reply to {event.id}: its sender has no inbox") from None
        inbox = Inbox(event.root, event.team, name)  # an outsider wrote, so this is no typo
    return Aliases(settings.roots).name_of(inbox)


def post_reply(event: Event, keys: Entry, settings: Settings) -> Event:
    recipient = inbox_of_sender(event, settings)
    keys = keys | {
        "reply_to": event.id,
        "reply_to_msg_id": own_id(event),
        "thread": thread_of(event),
        "hops": hops_of(event) or None,
    }
    # Unread, an answer to oneself would be handled and answered in its turn, for ever.
    source = compose(event.member, keys, settings.limits, read=recipient == inbox_of(event))
    return post(recipient, source, settings)


def has_arrived(event: Event, msg_id: str, settings: Settings) -> bool:
    """Whether the answer with this id is in the sender's inbox or archive."""
    recipient, wanted = inbox_of_sender(event, settings), msg_id.encode()
    if wanted in load_settled(recipient, settings.limits).document.data:
        return True
    return any(archive.read_backwards(recipient, wanted))
