"""Rules about the source that import-linter cannot express."""

import re
from dataclasses import fields

from inboxd.values.options import options_of
from inboxd.values.subscription import Filter, Subscription, SubscriptionOptions
from support import PROJECT

SOURCE = PROJECT / "daemon/inboxd"


def files_with(pattern):
    found = (path for path in SOURCE.rglob("*.py") if re.search(pattern, path.read_text()))
    return {str(path.relative_to(SOURCE)) for path in found}


def test_only_the_journal_opens_a_transaction():
    opening = files_with(r"@transaction|\.execute(many|script)?\(|\.commit\(")
    assert {name.split("/")[0] for name in opening} == {"journal"}


def test_no_report_writes():
    writing = files_with(r"\b(INSERT|UPDATE|DELETE)\b")
    assert [name for name in writing if not name.startswith("journal/store/")] == [
        "journal/schema.py"
    ]


def test_each_option_is_a_field_of_a_subscription():
    settable = {field.name for field in (*fields(Subscription), *fields(Filter))}
    assert settable - {"inboxes", "filter", "action", "handler", "handler_id"} == set(
        options_of(SubscriptionOptions)
    )
