"""Alerts through Apprise, to a loopback server."""

import pytest

from support import hook_table, send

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
