"""Properties of parsing and editing: every shortcut agrees with `json`."""

import json
import zlib

import pytest
from hypothesis import example, given, strategies as st

from inboxd.journal.store.scans import align
from inboxd.mailbox import archive
from inboxd.mailbox.document import (
    ParseError,
    appended,
    marked_read,
    outline,
    parse,
    with_flags_set,
    without,
)
from inboxd.mailbox.inbox import relocate
from inboxd.mailbox.salvage import whole_entries
from inboxd.values.entry import fingerprint
from inboxd.values.jsontext import encode_json

DEPTH = 100
words = st.sampled_from(['"read": false}', "},{", "]", "\\", "\ud83d", "read", "é"]) | st.text(
    max_size=8
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=5,
)


@st.composite
def messages(draw):
    keys = {"from": draw(st.sampled_from("ab")), "text": draw(words)}
    keys |= draw(st.dictionaries(st.sampled_from(["x", 'a"read', "meta"]), values, max_size=2))
    if draw(st.integers(0, 4)):
        keys["read"] = draw(st.sampled_from([False, False, True, 0, "false", None]))
    return dict(draw(st.permutations(list(keys.items()))))


inboxes = st.lists(messages() | messages() | values, max_size=8)


@st.composite
def savers(draw):
    indent, ascii_only = draw(st.sampled_from([None, 0, 2, "\t"])), draw(st.booleans())
    newline = draw(st.sampled_from(["\n", "\r\n"]))
    codec = draw(st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]))

    def save(entries):
        text = json.dumps(entries, indent=indent, ensure_ascii=ascii_only)
        return text.replace("\n", newline).encode(codec, "backslashreplace")

    return save


@given(inboxes, savers())
def test_parsing_finds_the_entries_that_json_does(entries, save):
    document = parse(save(entries), DEPTH)
    assert [document.entry(index) for index in range(len(document.ends))] == entries
    assert document.encode(document.data) == save(entries)


@given(inboxes, savers(), messages())
def test_appending_keeps_every_other_entry_and_the_encoding(entries, save, new):
    document = parse(save(entries), DEPTH)
    raw = document.encode(appended(document, encode_json(new)))
    assert json.loads(raw) == [*entries, new]
    assert json.detect_encoding(raw) == json.detect_encoding(save(entries))


@given(inboxes, savers(), st.data())
def test_marking_changes_the_chosen_flags_and_nothing_else(entries, save, data):
    document = parse(save(entries), DEPTH)
    chosen = [index for index in document.unread() if data.draw(st.booleans())]
    marked = json.loads(document.encode(marked_read(document, chosen)))
    expected = [e | {"read": True} if i in chosen else e for i, e in enumerate(entries)]
    assert json.dumps(marked) == json.dumps(expected)


@given(inboxes, savers(), st.data())
def test_what_is_known_after_marking_agrees_with_a_parse(entries, save, data):
    document = parse(save(entries), DEPTH)
    chosen = [index for index in document.unread() if data.draw(st.booleans())]
    known = with_flags_set(document, chosen, marked := marked_read(document, chosen))
    assert known == parse(document.encode(marked), DEPTH) or len(marked) > len(document.data)


@given(inboxes, savers(), st.sets(st.integers(0, 8)))
def test_removing_keeps_the_rest(entries, save, dropped):
    document = parse(save(entries), DEPTH)
    kept = json.loads(document.encode(without(document, dropped)))
    assert kept == [each for index, each in enumerate(entries) if index not in dropped]


def outcome(raw, previous=None):
    try:
        return parse(raw, DEPTH, previous)
    except ParseError as error:
        return str(error)


@given(st.lists(messages() | st.integers(), max_size=14), savers(), st.data())
def test_a_parse_that_builds_on_the_last_agrees_with_a_fresh_one(entries, save, data):
    previous = parse(save(entries), DEPTH)
    chosen = [index for index in previous.unread() if not data.draw(st.integers(0, 3))]
    start, length = data.draw(st.integers(0, 14)), data.draw(st.integers(0, 2))
    spliced = [*entries[:start], *data.draw(inboxes), *entries[start + length :]]
    at, junk = data.draw(st.integers(0, len(previous.data))), data.draw(st.binary(max_size=2))
    marked = marked_read(previous, chosen)
    for raw in (
        previous.encode(marked),
        save(spliced),
        save(entries)[:at],
        marked[:at] + junk + marked[at + length :],
        previous.data[:at] + b"1" + previous.data[at:],
    ):
        assert outcome(raw, previous) == outcome(raw)


@given(st.lists(messages(), min_size=1, max_size=5), st.data())
def test_a_file_cut_short_is_never_taken_for_a_shorter_inbox(entries, data):
    raw = encode_json(entries)
    cut = data.draw(st.integers(1, len(raw) - 1))
    with pytest.raises(ParseError):
        parse(raw[:cut], DEPTH)
    whole = sum(end <= cut for end in parse(raw, DEPTH).ends)
    assert [json.loads(source) for source in whole_entries(raw[:cut])][:whole] == entries[:whole]


@given(messages(), savers())
def test_an_archive_line_holds_the_entry(message, save):
    line = archive.line_for("id", 1.5, parse(save([message]), DEPTH).source(0))
    assert line.count(b"\n") == 1
    assert json.loads(line) == {"id": "id", "seen_at": 1.5, "entry": message}


@given(messages(), values)
def test_identity_ignores_layout_flag_and_new_keys(message, extra):
    changed = dict(reversed(message.items())) | {"read": True, "type": "message", "new": extra}
    assert fingerprint(changed) == fingerprint(message)
    for key in ("from", "text", "timestamp", "msg_id", "messageId", "message_id", "id"):
        assert fingerprint(message | {key: "something else"}) != fingerprint(message)


twins = st.lists(st.tuples(st.sampled_from([b"a", b"b"]), st.booleans()), max_size=8)


@given(twins, twins)
def test_alignment_pairs_as_many_twins_as_it_can_in_order(rows, entries):
    matches = align(rows, entries)
    for kind in (b"a", b"b"):
        paired = [
            m for m, e in zip(matches, entries, strict=True) if e[0] == kind and m is not None
        ]
        assert paired == sorted(set(paired))
        assert all(rows[index][0] == kind for index in paired)
        assert len(paired) == min(sum(each[0] == kind for each in side) for side in (rows, entries))


@given(twins, twins)
def test_alignment_of_a_file_that_only_grew_is_by_position(rows, more):
    assert align(rows, rows + more) == [*range(len(rows)), *[None] * len(more)]


@given(twins)
def test_alignment_follows_the_pruning_of_read_twins(rows):
    unread = [index for index, (_, read) in enumerate(rows) if not read]
    assert align(rows, [rows[index] for index in unread]) == unread


def test_a_flag_is_not_set_on_a_twin_that_moved_into_its_place():
    def inbox(*entries):
        return parse(encode_json([{"text": text, "read": False} for text in entries]), DEPTH)

    assert relocate(inbox("x", "a"), [1], inbox("a", "b")) == [0]
    assert relocate(inbox("a", "a"), [0], inbox("a")) == []


@given(st.lists(st.tuples(st.integers(0, 40), st.booleans()), max_size=6))
def test_the_crc_of_a_file_that_is_parsed_again_and_again_is_that_of_its_bytes(changes):
    entries, document = [{"text": "x" * 9000, "read": False} for _ in range(30)], None
    for index, is_new in changes:
        entries[index : index + 1 - is_new] = [{"text": f"{index}" * 5000, "read": True}]
        raw = json.dumps(entries).encode()
        document = parse(raw, 100, document)
        assert document.crc() == zlib.crc32(raw)


@given(
    st.lists(st.sampled_from(
        ["[", "]", ",", " ", "\r\n", '{"text":"a}"}', '{"text":"é\n","x":{}}', '{"text":1}', "}"]
    ), max_size=9)
)  # fmt: skip
@example(['[{"text":"a}"} , {"text":"é\n","x":{}}\r\n]\n'])
def test_an_append_to_an_outline_is_that_to_a_parse(pieces):
    for raw in ("".join(pieces).encode(), f"[{''.join(pieces)}]".encode()):
        if quick := outline(raw):
            assert appended(quick, b"{}") == appended(parse(raw, 100), b"{}")


def test_a_first_send_to_a_large_inbox_refuses_a_damaged_one_and_keeps_a_sound_one(box, demo):
    raw = box.put([{"from": "a", "text": "é" * 100}] * 500).read_bytes()
    assert outline(raw)
    box.run("send", "worker@demo", "hello", "--as", "lead")
    assert box.inbox().read_bytes().startswith(raw[:-2]) and box.entries()[500]["text"] == "hello"
    box.put(raw[:-2] + b",]", age=60)
    assert "a comma before" in box.run("send", "worker@demo", "x", "--as", "lead", code=1).stderr
