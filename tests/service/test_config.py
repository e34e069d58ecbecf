"""The config file, and where settings come from."""

import json
import os
from pathlib import Path

import pytest

import inboxd
from inboxd.mailbox.settings import default_config
from lab.sandbox import wait_for
from support import claude_team, entry, hook_table, linux_only, script, send

GOOD = hook_table(command=["true"], mark_read=True)


def test_check_shows_each_hooks_backlog_and_changes_nothing(box):
    box.put([entry(age=3 * 86400), entry(), entry(read=True)])
    box.config.write_text(GOOD + hook_table("recent", command=["true"], since="1h"))
    shown = box.run("run", "--check", "--config", box.config).stdout
    assert "hook (command): a backlog of 2 messages, the oldest 3d old" in shown
    assert "recent (command): a backlog of 1 message," in shown
    assert inboxd.status().subscriptions == []


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (
            GOOD + "mark_red = true",
            "hook 'hook': unknown key 'mark_red'; did you mean 'mark_read'?",
        ),
        (GOOD + "attempts = 0", "hook 'hook': attempts: 0 is not a whole number of 1 or more"),
        (GOOD + 'timeout = "soon"', "timeout: 'soon' is not a duration"),
        (GOOD + 'notify = "json://x"', "exactly one of command, agent, notify and tmux"),
        (GOOD + 'cwd = "absent"', "absent does not exist"),
        (GOOD + 'roots = ["x"]', "roots: it must come before the first [[hook]]"),
        (GOOD + GOOD, "name: another hook has it"),
        (GOOD.replace('name = "hook"', ""), "hook 1: name: every hook needs one"),
        (GOOD.replace("worker@demo", "worker"), "inboxes: 'worker' is not an address"),
        (GOOD.replace("worker@demo", "alice@s"), "steal"),
        (GOOD.replace("[[hook]]", "[[hooks]]"), "did you mean 'hook'?"),
        (GOOD.replace('"hook"', "\u201chook\u201d"), "curly quotes"),
        (f"```toml\n{GOOD}```", "Markdown fence"),
        (hook_table(command="cat | wc"), "no shell runs it"),
        (hook_table(command=["absent-program"]), "not on the PATH"),
        ('roots = ["C:\\Users"]', "single quotes"),
    ],
)
def test_an_error_names_the_file_the_hook_and_the_key(box, config, cause):
    claude_team(box, "s")
    box.config.write_text(config)
    (line,) = box.run("run", "--config", box.config, code=78).stderr.splitlines()
    assert str(box.config) in line
    assert cause in line


def test_a_typo_in_a_hooks_address_is_pointed_out(box, demo):
    joining = hook_table("joins", ["new@demo"], command=["true"], join=True)
    box.config.write_text(joining + GOOD.replace("worker@", "wroker@"))
    assert box.run("run", "--check", "--config", box.config).stdout.count("waiting") == 1
    (line,) = box.start("run", "--config", box.config).logs("waiting")
    assert "did you mean 'worker'?" in line["cause"]


@pytest.mark.parametrize("codec", ["utf-16", "latin-1"])
def test_a_config_that_is_not_utf_8_is_refused_with_the_cause(box, codec):
    box.config.write_bytes(f"# café\n{GOOD}".encode(codec))
    assert "save it as UTF-8" in box.run("run", "--config", box.config, code=78).stderr


def test_a_config_that_was_asked_for_must_exist(box):
    assert "No such file" in box.run("run", "--config", "absent.toml", code=78).stderr


@pytest.mark.parametrize(
    "raw",
    [
        GOOD.encode("utf-8-sig"),
        GOOD.replace("\n", "\r\n").encode(),
        GOOD.replace("\n", "\r").encode() + b"\x1a",
        b'[hook]\nname = "hook"\ninboxes = "worker@demo"\ncommand = "true"\nmark_read = "yes"',
    ],
    ids=["bom", "windows", "older systems", "by hand"],
)
def test_a_config_as_people_save_it_works(box, demo, raw):
    send()
    box.config.write_bytes(raw)
    (row,) = box.json("run", "--check", "--config", box.config)
    assert (row["name"], row["backlog"]) == ("hook", 1)


def test_paths_start_at_the_configs_folder_or_at_home(box):
    config = Path(default_config())
    config.parent.mkdir(parents=True)
    script(box, config.parent / "handle", 'echo "$PWD $1" > "$HOME/handled"')
    config.write_text('roots = ["teams"]\n' + hook_table(command=["./handle", "~/argument"]))
    box.start("run")
    assert inboxd.create_team("demo", "lead", ["worker"]).root == str(config.parent / "teams")
    send()
    handled = box.home / "handled"
    wait_for(lambda: handled.exists() and handled.read_text())
    assert handled.read_text() == f"{config.parent} {box.home}/argument\n"


def test_roots_come_from_the_flag_then_the_environment_then_the_config(box):
    for name in ("flag", "env1", "env2", "config"):
        inboxd.create_team(name, "lead", roots=name)
    box.config.write_text('roots = "~/config"')

    def teams(*options, **env):
        listed = box.json("team", "list", "--config", box.config, *options, env=env)
        return [team["name"] for team in listed]

    both = os.pathsep.join(["env1", "env2"])
    assert teams("--root", "flag", INBOXD_ROOT=both) == ["flag"]
    assert teams(INBOXD_ROOT=both) == ["env1", "env2"]
    assert teams() == ["config"]


def test_a_hook_can_reply_while_the_config_is_broken(box, demo):
    box.config.write_text("roots = [")
    env = {"INBOXD_CONFIG": str(box.config)}
    box.run("reply", send().id, "hi", env=env | {"INBOXD_ROOT": str(box.root)})
    assert len(box.entries("lead")) == 1


def test_settings_that_were_read_outlast_a_typo_in_the_config(box, demo):
    box.config.write_text("max_text_bytes = 50")
    where = inboxd.settings(config=box.config).where
    box.config.write_text("oops = [")
    assert inboxd.settings(**where).limits.max_text_bytes == 50
    assert inboxd.status("worker@demo", **where).inboxes[0].member == "worker"
    with pytest.raises(inboxd.ConfigError):
        inboxd.status(config=box.config)


def test_with_no_config_run_still_logs_and_records_every_message(box, demo):
    daemon = box.start("run")
    sent = send("private words")
    line = daemon.logged("message_seen")
    assert (line["id"], line["sender"], line["type"]) == (sent.id, "lead", "message")
    assert "private" not in json.dumps(daemon.logs())
    box.put([])
    assert [event.text for event in inboxd.log()] == ["private words"]


@linux_only
def test_a_name_that_the_locale_cannot_spell_is_blamed_on_the_locale(box):
    box.config.write_text(hook_table("Zoë", command=["true"]), "utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    ran = box.run("run", "--check", "--config", box.config, env=ascii_only, code=78)
    assert "set LANG=C.UTF-8" in ran.stderr
