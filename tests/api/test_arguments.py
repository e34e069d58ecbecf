"""Odd arguments either work, or get one of our errors."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import inboxd
from lab.sandbox import wait_for
from support import peek, send, texts

ODD = [None, "", -1, 1.5, float("nan"), "9" * 5000, b"bytes", [], [None], object(), "\ud83d", "\0"]
CALLS = {
    "send": {
        "address": "worker@demo",
        "text": "t",
        "sender": "lead",
        "summary": "s",
        "roots": None,
    },
    "ask": {"address": "worker@demo", "text": "t", "sender": "lead", "timeout": 0},
    "reply": {"message": "0", "text": "t", "approve": False, "state_dir": None, "config": None},
    "read": {"address": "worker@demo", "peek": True, "since": None, "types": None, "kind": None},
    "log": {"grep": None, "limit": 1, "dead": False, "senders": None},
    "why": {"message": "0"},
    "retry": {"name": "n", "all": False},
    "create_team": {"name": "demo", "leader": "lead", "members": ()},
    "show_team": {"name": "demo"},
    "delete_team": {"name": "absent"},
    "join_team": {"address": "new@demo"},
    "leave_team": {"address": "other@demo"},
}


@pytest.mark.parametrize("call", CALLS)
def test_no_argument_gets_a_bare_exception(demo, call):
    bare = []
    for key in CALLS[call]:
        for value in ODD:
            if key != "timeout" or value not in (None, 1.5):  # those wait
                try:
                    with suppress(inboxd.InboxdError):
                        getattr(inboxd, call)(**CALLS[call] | {key: value})
                except Exception as error:
                    bare.append((key, repr(value)[:20], type(error).__name__))
    assert bare == []


def test_none_means_no_limit(demo):
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(inboxd.ask, "worker@demo", "?", sender="lead", timeout=None)
        inboxd.reply(wait_for(peek)[0], "!")
        assert answer.result().text == "!"
    assert texts(inboxd.log(limit=None)) == ["?", "!"]
    assert sum(each.moved for each in inboxd.compact("*@demo", keep=None)) == 1


@pytest.mark.parametrize("pattern", ["a{99999999999}", "(" * 5000, "(?P<n>a)(?P<n>b)"])
@pytest.mark.parametrize("flags", [["log", "--grep"], ["watch", "--tmux", "a", "--prompt"]])
def test_a_pattern_that_cannot_be_compiled_gets_one_line(box, flags, pattern):
    (line,) = box.run(*flags, pattern, code=2).stderr.splitlines()
    assert "not a regular expression" in line


def test_a_root_with_a_colon_works_in_a_hook_and_in_the_service(box):
    root = box.home / "a:b"
    inboxd.create_team("demo", "lead", ["worker"], roots=root)
    inboxd.send("worker@demo", "ping", sender="lead", roots=root)
    hook = 'inboxd reply "$INBOXD_ID" pong && inboxd send lead too'
    box.run("watch", "worker@demo", "--once", "--attempts", "1", "--root", root, "--exec", hook)
    assert texts(inboxd.read("lead@demo", roots=root)) == ["pong", "too"]
    unit = box.run("service", "install", "--print", env={"INBOXD_ROOT": str(root)}).stdout
    assert str(root) in unit


def test_every_error_survives_pickling(box, demo):
    box.put(b"[{", "other", age=60)
    with pytest.raises(inboxd.PartlySentError) as caught:
        send(to="*@demo")
    kinds = [getattr(inboxd, name) for name in inboxd.__all__ if name.endswith("Error")]
    with_facts = [
        caught.value,
        inboxd.PartlyAnsweredError([], {"worker@demo": "cause"}),
        inboxd.TooLateError([inboxd.Unsending("3f9a", "worker@demo", False, ("read",))]),
    ]
    plain = (kind("cause") for kind in kinds if kind not in map(type, with_facts))
    for error in (*with_facts, inboxd.Retry("r", after=2), *plain):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy)) == (type(error), str(error))
        for key in ("sent", "after", "unanswered", "results"):
            assert getattr(copy, key, None) == getattr(error, key, None)
