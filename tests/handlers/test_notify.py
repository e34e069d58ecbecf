"""Alerts through Apprise, to a loopback server."""

import json
from unittest import mock
from urllib.parse import parse_qsl

import apprise
import pytest
import requests
from markdown_it import MarkdownIt

import inboxd
from inboxd.handlers import notify
from lab.sandbox import wait_for
from support import entry, hook_table, running, send

REQUEST = {"type": "permission_request", "tool_name": "Bash", "input": {"command": "rm -r build"}}


def test_an_alert_names_the_tool_and_its_input_and_old_mail_is_left_out(box, demo, webhook):
    send("old")
    daemon = box.start("watch", "--notify", webhook.url)
    sent = send(REQUEST, to="lead@demo", sender="worker")
    daemon.logged("delivered")
    assert [(post["title"], post["message"]) for post in webhook.posts] == [
        (
            "Permission request from worker to lead@demo",
            f'Bash: {{"command": "rm -r build"}}\nid {sent.id}',
        )
    ]


def test_once_alerts_for_the_backlog(box, demo, webhook):
    send("old")
    box.run("watch", "--notify", webhook.url, "--once")
    assert [post["title"] for post in webhook.posts] == ["Message from lead to worker@demo"]


def test_a_failure_is_retried_and_the_urls_secrets_go_nowhere(box, demo, webhook):
    webhook.failures += [500, 403]
    box.config.write_text(hook_table(notify=webhook.url, backoff=0.01))
    daemon = box.start("run", "--config", box.config)
    sent = send()
    assert daemon.logged("delivered")["attempt"] == len(webhook.posts) == 3
    commands = ["status"], ["why", sent.id], ["run", "--check"], ["service", "install", "--print"]
    shown = [box.run(*command, "--config", box.config).stdout for command in commands]
    assert "s3cret" not in "".join(shown) + daemon.stderr.read_text()
    assert not any(b"s3cret" in path.read_bytes() for path in box.state.glob("journal*"))


def test_a_bad_url_is_refused_without_being_repeated(box):
    result = box.run("watch", "--notify", "nonsense://s3cret", code=2)
    assert "does not understand the URL" in result.stderr
    assert "s3cret" not in result.stderr


@pytest.mark.parametrize(
    ("module", "command", "extra"),
    [
        ("apprise", ["watch", "--notify", "json://x"], "notify"),
        ("mcp", ["mcp", "--as", "a@b"], "mcp"),
    ],
)
def test_a_missing_extra_gives_one_line(box, module, command, extra):
    source = f"import sys; sys.modules['{module}'] = None; from inboxd.cli.main import main; main()"
    process = box.python(source, *command)
    assert process.popen.wait(60) == 1
    (line,) = process.stderr.read_text().splitlines()
    assert f"inboxd[{extra}]" in line


MARKUP = "*b* _i_ ~s~ ```c``` [l](http://a.test) <http://a.test|l> <users/all> ||s|| @all @**all**"
LIVE = "*b*", "_i_", "~s~", "`c`", "[l]", "<http", "<users", "||s", "@all", "@*", "[x]"
KEY = "a" * 32


@pytest.fixture
def posted(box, logs):
    """What Apprise posts for a text. Most services have a fixed host, so no request is let out."""

    def alert(url, text):
        box.put([entry(text, sender="[x](http://a.test) @all")])
        answer = requests.Response()
        answer.status_code, answer._content = 200, b'{"ok": true}'
        poller = inboxd.Poller()
        poller.add_hook(notify=url, since="all", attempts=1)
        with mock.patch("requests.Session.send", return_value=answer) as post, running(poller):
            wait_for(lambda: logs("delivered") or logs("delivery_dead"))
        body = post.call_args.args[0].body
        body = body.decode() if isinstance(body, bytes) else body
        return json.loads(body) if body.startswith("{") else dict(parse_qsl(body))

    return alert


@pytest.mark.parametrize(
    "url",
    [
        "gchat://space/key/token", "workflow://127.0.0.1:443/flow/signature",
        f"wxteams://{KEY * 3}", f"rocket://{KEY}/{KEY}@127.0.0.1", "nctalk://u:p@127.0.0.1/room",
        f"feishu://{KEY}", f"lark://{KEY}", "wecombot://key", "synology://127.0.0.1/token",
        "misskey://token@127.0.0.1", "revolt://token/01ABC", f"ryver://org/{KEY[:15]}",
        f"schan://{KEY}", "hassio://127.0.0.1/token", "ntfy://127.0.0.1/topic?format=markdown",
        f"slack://T1JJ3T3L2/A1BRTD4JD/{KEY[:24]}/#room?format=markdown",
    ],
    ids=lambda url: url.partition(":")[0],
)  # fmt: skip
def test_a_service_that_reads_markup_gets_none(posted, url):
    shown = json.dumps(posted(url, f"{MARKUP} some_name"), ensure_ascii=False)
    shown = shown.replace("\\uff0a", "\uff0a").replace("\\", "")
    assert [sign for sign in LIVE if sign in shown] == []
    assert "\uff0ab\uff0a" in shown and "some_name" in shown


@pytest.mark.parametrize("options", ["", "?format=markdown"])
@pytest.mark.parametrize("text", [MARKUP, "```", "````` @**all**"])
def test_zulip_gets_the_text_whole_in_a_block_of_code(posted, text, options):
    (block,) = MarkdownIt().parse(posted(f"zulip://bot@org/{KEY}/room{options}", text)["content"])
    assert (block.type, block.content.partition("\n")[0]) == ("fence", text)


@pytest.mark.parametrize(
    "url", ["mastodon://token@127.0.0.1", "matrix://u:token@127.0.0.1?mode=matrix"]
)
def test_a_service_that_reads_mentions_gets_none(posted, url):
    shown = json.dumps(posted(url, "*b* @room"), ensure_ascii=False)
    assert ("*b* @\u200broom" in shown, "@all" in shown) == (True, False)


@pytest.mark.parametrize(
    "url", ["ntfy://127.0.0.1/topic", "gotify://127.0.0.1/t", "json://127.0.0.1"]
)
def test_a_service_that_shows_plain_text_gets_it_as_it_is(posted, url):
    assert posted(url, MARKUP)["message"].partition("\n")[0] == MARKUP


def test_each_service_that_we_list_is_one_of_apprises():
    if int(apprise.__version__.partition(".")[0]) < 2:
        pytest.skip("this Apprise lacks the newer services")
    known = {plugin.__name__ for plugin in apprise.NotificationManager().plugins()}
    assert (notify._TAKE_ESCAPES | notify._READ_MARKUP | notify._READ_MENTIONS) - known == set()
