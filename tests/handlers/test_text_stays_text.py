"""Nothing is cut, dropped or taken for markup in silence."""

import json
import signal
import subprocess
import sys
from unittest import mock
from xml.etree import ElementTree

import pytest
from hypothesis import given, strategies as st

import inboxd
from inboxd.values.protocol import gist
from inboxd.values.text import one_line, printable
from lab.sandbox import wait_for
from support import entry, hook_table, need, on_terminal, running, send, texts


def request(command):
    payload = {"toolName": "bash", "toolInput": command}
    return {"protocol": "permission_request", "requestId": "r", "payload": payload}


@pytest.mark.parametrize("on_a_terminal", [False, True])
def test_a_consumer_prints_the_whole_text(box, demo, on_a_terminal):
    text = "word " * 400 + "\nsecond line END"
    send(text)
    command = "watch", "worker@demo", "--once", "--mark-read"
    assert text in (on_terminal(box, *command) if on_a_terminal else box.run(*command).stdout)


@given(st.lists(st.sampled_from(["a", " " * 50, "\x1b[0m" * 20, "\n", "\0" * 60])).map("".join))
def test_a_line_is_whole_or_its_cut_is_marked(text):
    whole = " ".join(printable(text).split())
    assert one_line(text, 5) == (whole if len(whole) <= 5 else whole[:4] + "…")


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("ls" + " " * 4100 + "; HIDDEN", "bash: ls ; HIDDEN"),
        ("ls \x1b]0;; HIDDEN\x07", r"bash: ls \x1b]0;; HIDDEN\x07"),
        ("ls #\nHIDDEN", "bash: ls # ⏎ HIDDEN"),
        ("ls " + "x" * 4100 + "; HIDDEN", "[too long to show whole] bash: ls xxx"),
    ],
    ids=["spaces", "escape", "newline", "long"],
)
def test_no_part_of_a_request_is_hidden_unannounced(box, demo, webhook, command, shown):
    send(request(command))
    box.run("watch", "--once", "--notify", webhook.url)
    assert webhook.posts[0]["message"].startswith(shown)
    assert shown in box.run("log").stdout
    assert shown[:30] in " ".join(on_terminal(box, "log", env={"NO_COLOR": "1"}).split())


def test_a_sandbox_request_names_the_host(demo):
    asked = {"type": "sandbox_permission_request", "hostPattern": {"host": "example.org"}}
    assert gist(send(asked)) == "network: example.org"


HOSTILE = "@everyone [a](b) ||hidden||"
ESCAPED = "\\@\u200beveryone \\[a\\]\\(b\\) \\|\\|hidden\\|\\|"


@pytest.mark.parametrize("options", ["", "?format=markdown"])
def test_mattermost_gets_text_as_text(box, webhook, options):
    box.put([entry(HOSTILE, sender="@channel")])
    url = f"mmost://127.0.0.1:{webhook.server_port}/{'a' * 26}{options}"
    box.run("watch", "--once", "--notify", url)
    (post,) = webhook.posts
    assert (ESCAPED in post["text"], "@channel" in post["text"]) == (True, False)


@pytest.mark.parametrize("options", ["", "?format=markdown"])
def test_discord_gets_text_as_text(box, logs, options):
    """Apprise knows only Discord's own host, so the request is caught on its way out."""
    box.put([entry(HOSTILE)])
    poller = inboxd.Poller()
    poller.add_hook(notify=f"discord://1234567890/{'a' * 64}{options}", since="all")
    answer = mock.Mock(status_code=200, headers={})
    with mock.patch("requests.post", return_value=answer) as post, running(poller):
        wait_for(lambda: logs("delivered"))
    posted = json.dumps(json.loads(post.call_args.kwargs["data"]))
    assert (json.dumps(ESCAPED)[1:-1] in posted, "@everyone" in posted) == (True, False)


@pytest.mark.parametrize("verb", ["send worker@demo", "ask worker@demo", "reply ID"])
def test_empty_standard_input_sends_nothing(box, demo, verb):
    words = verb.replace("ID", send().id).split()
    result = box.run(*words, "-", input="", code=2, env={"INBOXD_AS": "lead"})
    assert ("standard input is empty" in result.stderr, len(inboxd.log())) == (True, 1)


def test_strict_json_gets_a_lone_surrogate_through_jq(box, demo):
    need("jq")
    send("cut \ud83d"), send("later")
    for pipeline in ("inboxd log --json | jq -r .text", "inboxd watch --once --exec 'jq -r .text'"):
        env = box.env | {"INBOXD_STRICT_JSON": "1"}
        shown = subprocess.run(["sh", "-c", pipeline], env=env, capture_output=True, text=True)
        assert shown.stdout == "cut \ufffd\nlater\n"


@pytest.mark.parametrize("typo", ["swep = 1", "[[hook"])
def test_mail_flows_under_a_default_root_despite_a_typo_in_the_config(box, demo, typo):
    box.config.write_text(typo)
    box.env["INBOXD_CONFIG"] = str(box.config)
    sent = box.run("send", "worker@demo", "hi", "--as", "lead")
    assert "config_ignored" in sent.stderr
    box.run("reply", sent.stdout.strip(), "-", input="ho")
    assert texts(box.json("read", "lead@demo")) == ["ho"]
    for command in (["send", "worker@elsewhere", "hi", "--as", "lead"], ["ack", "abc"], ["run"]):
        assert str(box.config) in box.run(*command, code=78).stderr


def test_the_roots_of_a_config_with_a_typo_still_count(box, demo):
    inboxd.create_team("demo", "lead", ["worker"], roots="chosen")
    box.config.write_text('roots = "chosen"\nswep = 1')
    env = {"INBOXD_CONFIG": str(box.config)}
    assert box.json("send", "worker@demo", "x", "--as", "a", env=env)[0]["root"].endswith("chosen")


def test_doctor_tells_of_a_process_that_cannot_do_its_job(box, demo):
    def kinds():
        return [found.kind for found in inboxd.doctor()]

    box.config.write_text(good := hook_table(command=["true"]))
    daemon = box.start("run", "--config", box.config)
    box.config.write_text("[[hook")
    daemon.send_signal(signal.SIGHUP)
    assert "reload failed" in wait_for(inboxd.doctor)[0].problem
    box.config.write_text(good)
    daemon.send_signal(signal.SIGHUP)
    wait_for(lambda: kinds() == [])
    if sys.platform == "linux":
        daemon.send_signal(signal.SIGSTOP)
        wait_for(lambda: "process_stopped" in kinds())
    daemon.kill()
    box.put([entry(age=7200)])
    inboxd.status()
    assert kinds() == ["not_running"]


def test_xml_names_no_file_for_a_coding_agent_to_pull_in(box, demo):
    text = "see @/some/file, @~/notes and a@b &#64;"
    box.put([{"from": "x @/etc/passwd", "text": text, "timestamp": "@/now"}])
    box.run("watch", "--once", "--input", "xml", "--exec", "cat > prompt")
    prompt = (box.home / "prompt").read_text()
    assert ("@" in prompt, ElementTree.fromstring(prompt).text.strip()) == (False, text)
    assert box.run("read", "worker@demo", "--xml").stdout == prompt


@pytest.mark.parametrize(
    "command",
    [
        "watch --once --exec cat", "watch --once --batch 5 --exec cat", "watch --once --json",
        "read worker@demo --json", "log --json", "requests --json", "show ID --json",
        "why ID --json",
    ],
)  # fmt: skip
def test_json_names_no_file_for_a_coding_agent_to_pull_in(box, demo, command):
    text = 'see @/some/file, @"a b", \\@c and \\u0040'
    keys = {"summary": "@/a", "ask": True, "x @/key": ["@/item"]}
    box.put([entry(text, sender="x @/etc/passwd", **keys)])
    shown = box.run(*command.replace("ID", inboxd.log()[0].id).split()).stdout
    assert "@" not in shown
    assert json.dumps(text) in json.dumps(json.loads(shown))
