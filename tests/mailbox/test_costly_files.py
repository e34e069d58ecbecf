"""Small files that would cost much to parse. Each is refused for its inbox alone."""

import json

import pytest
from hypothesis import given, strategies as st

import inboxd
from inboxd.mailbox import document
from inboxd.values import jsontext
from support import entry, linux_only, peek, send, texts

BRACKETS = b"[" + b"[]," * 10_000_000 + b"[]]"
COSTLY = {
    "an open string in deep brackets": (b"[" * 2000 + b'"' + b'\\"' * 1_500_000, "not a valid"),
    "a million numbers": (b"[" + b"0," * 1_000_000 + b"0]", "are no message"),
    "one entry of brackets": (b'[{"text": "x", "x": ' + BRACKETS + b"}]", "100,000 parts"),
    "nothing but starts of objects": (b'[{"text": "x"},' + b'{"' * 400_000, "not a valid"),
}
# Whatever is quadratic in these takes hours, and is ended by the limit on CPU time.
LIMITED = ["sh", "-c", 'ulimit -v 700000; ulimit -t 60; exec "$@"', "sh"]


@linux_only
@pytest.mark.parametrize("name", COSTLY)
def test_it_is_refused_and_the_other_inboxes_go_on(box, demo, name):
    raw, cause = COSTLY[name]
    box.put(raw, age=60)
    send(to="other@demo")
    result = box.run("watch", "--once", "--json", via=LIMITED, code=1)
    assert json.loads(result.stdout)["member"] == "other"
    assert (cause in result.stderr, len(result.stderr.splitlines()) < 5) == (True, True)
    assert cause in box.run("send", "worker@demo", "x", "--as", "a", via=LIMITED, code=1).stderr
    assert "worker.json" in box.run("doctor", "--fix", via=LIMITED, code=None).stdout


@linux_only
def test_the_same_brackets_in_a_text_a_roster_or_an_archive_cost_nothing(box, demo):
    box.put([entry('{"type": "x", "x": ' + BRACKETS.decode() + "}")])
    (box.root / "demo/team.json").write_bytes(b'{"members": ' + BRACKETS[:15_000_000] + b"[]]}")
    (box.root / "demo/archive").mkdir()
    (box.root / "demo/archive/lead.jsonl").write_bytes(BRACKETS)
    assert [event["type"] for event in box.json("log", via=LIMITED)] == ["message"]
    assert "100,000 parts" in box.run("team", "show", "demo", via=LIMITED, code=1).stderr


def test_many_skipped_entries_make_few_log_lines(box, logs):
    box.put([*range(500), entry()])
    assert texts(peek()) == ["hello"]
    assert len(logs("entry_skipped")) == 10
    assert logs("entry_skipped")[-1]["cause"].endswith("490 more are skipped too")


def test_running_out_of_memory_is_that_inboxs_fault(box, demo, monkeypatch):
    def run_out(*_):
        raise MemoryError

    box.put([entry("other")], "other")
    monkeypatch.setattr(document, "_read_entry", run_out)
    assert {row.member for row in inboxd.status().inboxes if row.error} == {"other"}


values = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["text", "x"]), inner),
    max_leaves=8,
)


@given(st.lists(values), st.integers(1, 40))
def test_the_size_of_the_window_changes_no_parse(entries, size):
    raw = json.dumps(entries).encode()
    whole = document.parse(raw, 100)
    with pytest.MonkeyPatch.context() as patch:
        for module in (document, jsontext):
            patch.setattr(module, "SMALL_VALUE", size)
        assert document.parse(raw, 100) == whole
