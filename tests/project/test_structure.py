"""Rules about the source that import-linter cannot express."""

import re
from collections import Counter
from dataclasses import fields
from pathlib import Path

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
    assert sorted(name for name in writing if not name.startswith("journal/store/")) == [
        "journal/closing.py",
        "journal/schema.py",
    ]


def test_each_option_is_a_field_of_a_subscription():
    settable = {field.name for field in (*fields(Subscription), *fields(Filter))}
    assert settable - {"inboxes", "filter", "action", "handler", "handler_id", "staged"} == set(
        options_of(SubscriptionOptions)
    )


def test_only_one_module_reads_our_keys_in_an_entry():
    assert files_with(r"\.extra(\[|\.get\()| in \w+\.extra") == {"values/event.py"}


def test_no_class_name_has_two_meanings():
    names = re.findall(
        r"^class _?(\w+)", "\n".join(map(Path.read_text, SOURCE.rglob("*.py"))), re.M
    )
    assert [name for name, count in Counter(names).items() if count > 1] == []
