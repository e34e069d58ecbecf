"""Inboxes as people and scripts really save them, limits, and writes that fail."""

import json
import os
import socket
import stat
import threading
from contextlib import suppress
from datetime import datetime, timedelta, timezone

import pytest

import inboxd
from inboxd.mailbox.inbox import load
from inboxd.mailbox.settings import Limits
from inboxd.values.address import Inbox
from support import at_the_first_wait, entry, linux_only, peek, send, texts, watching

CLEAN = [entry("héllo 你好"), entry("second")]
PRETTY = json.dumps(CLEAN, indent=2, ensure_ascii=False)


def changed(**keys):
    return json.dumps([{k: v for k, v in (e | keys).items() if v is not ...} for e in CLEAN])


SAVED = {
    "bom": PRETTY.encode("utf-8-sig"),
    "utf-16": PRETTY.encode("utf-16"),
    "utf-16 with no bom": PRETTY.encode("utf-16-le"),
    "crlf": PRETTY.replace("\n", "\r\n") + "\r\n",
    "tabs": json.dumps(CLEAN, indent="\t"),
    "one line": json.dumps(CLEAN, separators=(",", ":")),
    "lone surrogate": changed(note="\ud83d"),
    "huge integer": changed(n=0).replace('"n": 0', '"n": ' + "9" * 5000),
    "not a number": changed(n=float("nan")),
    "no read": changed(read=...),
    "read as a string": changed(read="false"),
    "read as 0": changed(read=0),
    "read as null": changed(read=None),
    "no timestamp": changed(timestamp=...),
    "epoch seconds": changed(timestamp=1798175793),
    "no sender": changed(**{"from": ...}),
    "content for text": PRETTY.replace('"text"', '"content"'),
    "raw newline in a string": changed(note="@").replace("@", "a\nb"),
}


@pytest.mark.parametrize("variant", SAVED)
def test_a_saved_file_is_delivered_and_marked_like_a_clean_one(box, variant):
    raw = SAVED[variant]
    box.put(raw if isinstance(raw, bytes) else raw.encode())
    send("third")
    events = inboxd.read("worker@demo")
    assert texts(events) == ["héllo 你好", "second", "third"]
    json.dumps([event.to_dict() for event in events], allow_nan=False)
    entries = json.loads(box.inbox().read_bytes(), strict=False, parse_int=str)
    assert [each["read"] for each in entries] == [True] * 3


@pytest.mark.parametrize("epoch", [1798175793, 1798175793.0, 1798175793000, "1798175793000"])
def test_an_epoch_timestamp_becomes_iso(box, epoch):
    box.put([entry(timestamp=epoch)])
    assert peek()[0].timestamp == "2026-12-25T05:16:33.000Z"


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M:%S%z", "%Y-%m-%dT%H:%M:%S+05:30"])
def test_since_understands_offsets(box, form):
    now = datetime.now(timezone(timedelta(hours=5.5)))
    box.put([entry(str(n), timestamp=f"{now - timedelta(hours=n):{form}}") for n in (2, 0)])
    assert texts(peek(since="1h")) == ["0"]


def test_a_lone_surrogate_survives_the_whole_way(box, demo):
    send("cut \ud83d")
    assert texts(box.json("read", "worker@demo")) == ["cut \ud83d"]
    assert texts(box.entries()) == ["cut \ud83d"]
    assert "cut \ufffd" in box.run("log").stdout


def test_an_empty_file_that_is_seconds_old_is_an_empty_inbox(box):
    box.put(b"", age=60)
    assert peek() == []
    send()
    assert texts(box.entries()) == ["hello"]


@linux_only
def test_an_old_file_in_mid_truncation_is_not_taken_for_empty(box):
    path = box.put([entry("x" * 200_000)], age=60)
    writer = box.python(
        "import os, sys, time; path = sys.argv[1]; data = open(path).read()\n"
        "for _ in range(100):\n"
        "    with open(path, 'w') as file: file.write(data)\n"
        "    os.utime(path, (1, 1)); time.sleep(0.002)",
        path,
    )
    counts = set()
    while writer.popen.poll() is None:
        with suppress(inboxd.FileError):
            counts.add(len(load(Inbox(str(box.root), "demo", "worker"), Limits()).document.ends))
    assert counts == {1}


@pytest.mark.parametrize("so_far", [b"", b'[{"from": "a", "te'])
def test_a_send_waits_for_a_file_in_mid_write(box, so_far):
    box.put(so_far)
    with at_the_first_wait(lambda: box.put([entry("theirs")])):
        send("ours")
    assert texts(box.entries()) == ["theirs", "ours"]


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b'[{"from": "a", "text": "b"}', "cut short"),
        (b'[{"from": "a", "text": "b"},]', "comma before the closing bracket"),
        (b'{"messages": []}', "not a JSON array"),
        (b"// mail\n[]", "a comment"),
        (b"```json\n[]\n```", "Markdown fence"),
        (b"[][]", "more after the array"),
        (b"\0" * 64, "not a JSON array"),
    ],
)
def test_a_damaged_inbox_is_never_overwritten_or_taken_for_empty(box, raw, cause):
    box.put(raw, age=60)
    for call in (send, peek, lambda: inboxd.read("worker@demo")):
        with pytest.raises(inboxd.FileError, match=rf"worker\.json.*{cause}"):
            call()
    assert inboxd.compact("worker@demo")[0].error
    assert box.inbox().read_bytes() == raw


def test_an_entry_that_is_no_message_is_reported_skipped_and_kept(box, logs):
    junk = [None, "text", {"from": "a"}, entry(read="maybe"), entry(text=5)]
    box.put([entry("first"), *junk, entry("last")])
    assert texts(inboxd.read("worker@demo")) == ["first", "last"]
    assert box.entries()[1:-1] == junk
    assert [line["index"] for line in logs("entry_skipped")] == [1, 2, 3, 4, 5]


def test_an_entry_in_another_encoding_is_named_and_its_bytes_kept(box, logs):
    box.put(b'[{"from": "a", "text": "caf\xe9"}, {"from": "a", "text": "fine"}]')
    assert texts(inboxd.read("worker@demo")) == ["fine"]
    assert b"caf\xe9" in box.inbox().read_bytes()
    assert logs("entry_skipped")[0]["cause"] == "its text is not UTF-8"


@pytest.mark.parametrize("depth", [101, 200_000])
def test_deep_nesting_costs_that_entry_alone(box, logs, depth):
    nested = "[" * depth + "]" * depth
    box.put(f'[{{"text": "deep", "x": {nested}}}, {{"text": "flat"}}]'.encode())
    send('{"type": "x", "x": ' + nested + "}")
    assert [(e.text[:4], e.type) for e in peek()] == [("flat", "message"), ('{"ty', "message")]
    assert "max_depth" in logs("entry_skipped")[0]["cause"]


def test_an_inbox_over_the_limit_is_refused_alone(box, demo):
    os.truncate(box.inbox(), (128 << 20) + 1)
    send(to="other@demo")
    result = box.run("watch", "--once", "--json", code=1)
    assert json.loads(result.stdout)["member"] == "other"
    assert "max_inbox_bytes" in result.stderr


def test_a_text_over_the_limit_is_refused(box, demo):
    send("x" * (8 << 20))
    with pytest.raises(inboxd.RefusedError, match="max_text_bytes"):
        send("x" * ((8 << 20) + 1))
    assert len(box.entries()) == 1


def test_limits_come_from_the_config(box, demo, monkeypatch):
    box.config.write_text('max_text_bytes = 300\nmax_inbox_bytes = "0.5 KiB"')
    monkeypatch.setenv("INBOXD_CONFIG", str(box.config))
    send("x" * 300)
    with pytest.raises(inboxd.RefusedError, match="300 bytes"):
        send("x" * 301)
    with pytest.raises(inboxd.RefusedError, match="inboxd compact"):
        send("x" * 300)


def test_what_is_not_a_regular_inbox_file_is_passed_over(box, demo):
    os.mkfifo(box.inbox("pipe"))
    box.inbox("folder").mkdir()
    box.inbox("loop").symlink_to(box.inbox("loop"))
    box.inbox("dangling").symlink_to("nowhere")
    box.inbox("device").symlink_to("/dev/zero")
    box.inbox().with_suffix(".json.tmp.1234").write_text(json.dumps([entry("temp")]))
    (box.root / "stray-file").touch()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(os.path.relpath(box.inbox("socket")))
        send()
        assert texts(box.json("watch", "--once")) == ["hello"]
    with pytest.raises(inboxd.FileError, match="not a regular file"):
        send(to="pipe@demo")


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_writes_keep_the_mode_and_leave_nothing_behind(box, mode):
    box.put([{"text": "no flag"}]).chmod(mode)
    send()
    inboxd.read("worker@demo")
    inboxd.compact("worker@demo")
    assert stat.S_IMODE(box.inbox().stat().st_mode) == mode
    assert stat.S_IMODE((box.root / "demo/archive/worker.jsonl").stat().st_mode) == mode
    assert os.listdir(box.inbox().parent) == ["worker.json"]


def test_a_send_syncs_the_file_before_the_rename_and_the_folder_after(box, demo, monkeypatch):
    steps, fsync = [], os.fsync

    def spy(descriptor):
        steps.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), len(box.entries())))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", spy)
    send()
    assert steps == [(False, 0), (True, 1)]


def test_a_reader_with_no_lock_never_sees_half_a_file(box, demo):
    sender = threading.Thread(target=lambda: [send("x" * 50_000) for _ in range(30)])
    counts = []
    with watching(mark_read=True):
        sender.start()
        while sender.is_alive():
            counts.append(len(box.entries()))
    assert counts == sorted(counts)
    assert len(box.entries()) == 30


def test_a_read_only_folder_leaves_the_file_whole_and_says_so(box, demo, unprivileged):
    send("kept")
    box.inbox().parent.chmod(0o555)
    result = box.run("send", "worker@demo", "x", "--as", "lead", via=unprivileged, code=1)
    assert "worker.json: Permission denied" in result.stderr
    result = box.run("read", "worker@demo", via=unprivileged, code=1)
    assert "kept" in result.stdout
    assert "cannot mark mail read" in result.stderr
    box.inbox().parent.chmod(0o755)
    assert inboxd.read("worker@demo") == []
    assert box.flags() == [True]


@linux_only
def test_a_full_disk_leaves_the_file_whole_and_says_so(box, namespaces):
    box.root.mkdir(parents=True)
    steps = f"""
        mount -t tmpfs -o size=64k tmpfs {box.root}
        inboxd team create demo --leader lead worker && inboxd send worker@demo kept --as lead
        cat /dev/zero > {box.root}/.filler
        inboxd send worker@demo lost --as lead 2> error; echo $? >> error
        cp -r {box.inbox().parent} after
    """
    assert box.spawn(*namespaces, "sh", "-c", steps).popen.wait(60) == 0
    assert (box.home / "error").read_text().endswith("worker.json: No space left on device\n1\n")
    assert sorted(os.listdir("after")) == ["lead.json", "worker.json"]
    assert texts(json.loads((box.home / "after/worker.json").read_text())) == ["kept"]
