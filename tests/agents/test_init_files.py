"""`inboxd init` is one transaction, and a user's file means afterwards what it meant before."""

# ruff: noqa: F811 (the tests take the fixtures that are imported)

import errno
import json
import os
import re
import signal
import subprocess
import sys
import tomllib
import zlib
from itertools import count
from pathlib import Path

import pytest
from hypothesis import assume, given, strategies as st

import inboxd
from inboxd.agents.clients.codex_repair import with_swallowed_keys_freed
from inboxd.agents.project.documents import meaning, rewritten, with_ours, without_ours
from lab.sandbox import INBOXD
from support import PROJECT, script
from support.tied import (
    DOTTED,
    LINT,
    add_trusted_hook,
    codex_runs,
    files,
    git,
    keys_of,
    put,
    repository,
    run,  # noqa: F401
    shop,  # noqa: F401
    ties,
)

BOTH = "--agent", "claude", "--agent", "codex"
CONFIG = Path("config.toml")


@pytest.mark.parametrize(
    "text",
    [
        DOTTED,
        "\ufeff" + DOTTED.replace("\n", "\r\n"),
        DOTTED.rstrip(),
        'hooks.Stop = []\nsandbox_mode = "read-only"\n',
        '[mcp_servers]\ndocs.command = "a"\nweb.command = "b"\n',
        "[hooks]\nstate.x.enabled = true\nStop = []\n",
        'mcp_servers = {docs = {command = "a"}}  # inline\nhooks = {state = {}}\nmodel = "big"\n',
        '[mcp_servers.a]\ncommand = "a"\n[tui]\nbell = true\n[mcp_servers.b]\ncommand = "b"\n',
        'notes = """\n[mcp_servers.inboxd-mail]\nmodel = 1\n"""\n# the end',
        "# only a comment\n",
        "",
    ],
)
def test_codexs_configs_keep_their_meaning_and_their_lines(box, shop, run, text):
    paths = [put(each / ".codex/config.toml", text) for each in (shop, box.home)]
    run("init", "--agent", "codex")
    for path in paths:
        theirs = keys_of(path)
        assert with_ours(path, theirs, meaning(path, text)) == theirs
        if "\r" in text:
            assert path.read_bytes().startswith(b"\xef\xbb\xbf")
            assert b"\n" not in path.read_bytes().replace(b"\r\n", b"")
    assert "inboxd-mail" in keys_of(paths[0])["mcp_servers"]
    assert (codex_runs(box, shop), inboxd.doctor()) == ({"ours"}, [])
    for path in paths:
        path.write_bytes(path.read_bytes() + b"# about tui\n[later]\n")
    run("init", "--undo")
    for path in paths:
        assert keys_of(path) == meaning(path, text) | {"later": {}}
        assert all(line in path.read_text() for line in [*text.splitlines(), "# about tui"])


@given(
    st.lists(
        st.sampled_from(
            [
                'mcp_servers.a.command = "a"', "mcp_servers.b = {command = 'b'}", "[mcp_servers]",
                "[mcp_servers.c]", "mcp_servers = {}", "d.command = 'd'", "hooks.Stop = []",
                "[hooks]", "[[hooks.Start]]", '[hooks.state."k"]', "state.j.enabled = false",
                "hooks = {state = {}}", "[tui]", 'sandbox_mode = "read-only"', "# a comment", "",
                "list = [\n  [1],  # one\n]", "thread_unload_delay_secs = 5", '"a=b" = 1979-05-27',
            ]
        ),
        unique=True, max_size=7,
    ),
    st.sampled_from(
        [
            {"thread_unload_delay_secs": 0, "mcp_servers": {"inboxd-mail": {"args": ["a"]}}},
            {"hooks": {"state": {f"/a.b:{n}": {"trusted_hash": "h"} for n in range(2)}}},
        ]
    ),
)  # fmt: skip
def test_any_config_takes_our_keys_and_gives_them_up(lines, ours):
    try:
        before = tomllib.loads(text := "\n".join(lines))
    except tomllib.TOMLDecodeError:
        assume(False)
    assume(with_swallowed_keys_freed(text) == text)
    added = rewritten(CONFIG, text, with_ours(CONFIG, before, ours))
    assert with_swallowed_keys_freed(added) == added
    undone = rewritten(CONFIG, added, without_ours(tomllib.loads(added), ours, before))
    assert tomllib.loads(undone) == before
    assert undone.count("#") == added.count("#") == text.count("#")


def test_json_keeps_its_mark_indent_and_line_ends(box, shop, run):
    text = '\ufeff{\r\n\t"env": {\r\n\t\t"A": "\\ud83d"\r\n\t}\r\n}\r\n'
    path = put(shop / ".claude/settings.local.json", text)
    run("init", "--agent", "claude")
    assert path.read_bytes().startswith(text.removesuffix("\r\n}\r\n").encode())


def test_the_users_codex_hook_keeps_its_place_and_its_trust(box, shop, run):
    run("init", "--agent", "codex")
    add_trusted_hook(box, shop)
    before = files(box)
    run("init")
    assert files(box) == before
    run("init", "--undo")
    assert codex_runs(box, shop) == {"lint"}
    assert "hook.py" not in (shop / ".codex/hooks.json").read_text()
    run("init", "--agent", "codex")
    assert codex_runs(box, shop) == {"lint", "ours"}
    assert len(keys_of(shop / ".codex/hooks.json")["hooks"]["Stop"]) == 2


def test_a_hook_that_the_user_has_put_in_our_group_does_not_move(box, shop, run):
    run("init", "--agent", "codex")
    keys = keys_of(path := shop / ".codex/hooks.json")
    keys["hooks"]["Stop"][0]["hooks"] += LINT["hooks"]
    put(path, keys)
    for arguments in ((), ("--undo",)):
        run("init", *arguments)
        assert keys_of(path)["hooks"]["Stop"] == keys["hooks"]["Stop"]


def test_undo_keeps_a_value_that_the_user_has_changed(box, shop, run):
    run("init", "--agent", "codex")
    path = shop / ".codex/config.toml"
    put(path, path.read_text().replace("secs = 0", "secs = 30"))
    run("init", "--undo")
    assert keys_of(path) == {"thread_unload_delay_secs": 30}


def spoil(box, shop, path, how):
    """Make the file one that must not be changed."""
    dotfiles = repository(box.home / "dotfiles")
    put(kept := dotfiles / path.parent.name / path.name, "" if path.suffix == ".toml" else "{}")
    git(dotfiles, "add", ".")
    if how == "in a linked folder":
        path.parent.symlink_to(kept.parent)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if how == "a link":
        path.symlink_to(kept)
    elif how == "a hard link":
        path.hardlink_to(kept)
    elif how == "a pipe":
        os.mkfifo(path)
    elif how == "a loop":
        path.symlink_to(path.name)
    else:
        put(path, kept.read_text() if how in ("tracked", "deleted", "read-only") else how)
    if how in ("tracked", "deleted"):
        git(shop, "add", "--force", str(path))
    if how == "deleted":
        path.unlink()
    if how == "read-only":
        path.chmod(0o444)


@pytest.mark.parametrize(
    ("name", "how", "agent", "cause"),
    [
        ("shop/.codex/config.toml", "tracked", "codex", "git tracks"),
        ("shop/.codex/config.toml", "deleted", "codex", "git tracks"),
        ("shop/.codex/hooks.json", "in a linked folder", "codex", "dotfiles/.codex/hooks.json"),
        ("shop/.codex/hooks.json", "[", "codex", "does not parse"),
        ("shop/.codex/hooks.json", '{"hooks": []}', "codex", "'hooks' is not a table"),
        ("shop/.codex/config.toml", "mcp_servers.inboxd-mail.command = 'x'", "codex", "your own"),
        (".codex/config.toml", "model = ", "codex", "does not parse"),
        ("shop/.claude/settings.local.json", "tracked", "claude", "git tracks"),
        ("shop/.claude/settings.local.json", "a link", "claude", "git tracks"),
        ("shop/.claude/settings.local.json", "a hard link", "claude", "hard-linked"),
        ("shop/.claude/settings.local.json", "read-only", "claude", "read-only"),
        ("shop/.claude/settings.local.json", "a pipe", "claude", "not a regular file"),
        ("shop/.claude/settings.local.json", "a loop", "claude", "cannot read"),
        (".gemini/extensions/extension-enablement.json", "[]", "gemini", "not an object"),
        (".qwen/extensions/extension-enablement.json", "a link", "qwen", "git tracks"),
        (".config/opencode/plugins/inboxd.js", "// mine", "opencode", "did not write it"),
    ],
)
def test_an_agent_that_cannot_be_set_up_is_left_untouched_and_stops_no_other(
    box, shop, run, name, how, agent, cause
):
    def its_files():
        return {path: each for path, each in files(box).items() if agent in path}

    spoil(box, shop, box.home / name, how)
    before = its_files()
    said = run("init")
    assert cause in said and f"with: inboxd launch {agent}\n" in said
    assert (its_files(), len(ties(box)["shop"]["agents"])) == (before, 4)
    (finding,) = inboxd.doctor()
    assert cause in finding.problem
    run(*finding.remedy.rpartition(": inboxd ")[2].split())
    assert inboxd.doctor() == []


def test_the_line_that_is_offered_works_and_a_named_agent_must_succeed(box, shop, run):
    spoil(box, shop, shop / ".claude/settings.local.json", "tracked")
    said = run("init", "--agent", "claude", code=1)
    assert "Added claude-" in run(*said.rpartition("with: inboxd ")[2].split())
    git(shop, "rm", "--cached", "--quiet", ".claude/settings.local.json")
    run("init", "--all")
    assert (ties(box)["shop"]["agents"], inboxd.doctor()) == (["claude"], [])


def test_an_agent_that_fails_when_it_is_asked_stops_no_other(box, shop, run):
    script(box, "bin/codex", "echo out of order >&2")
    assert "because Codex did not list its hooks: out of order" in run("init")
    assert not (shop / ".codex").exists() and (shop / ".claude").exists()


@pytest.mark.parametrize("how", ["a link", "in a linked folder", "a hard link", "read-only"])
def test_codex_is_left_to_ask_for_trust_if_its_config_must_not_change(box, shop, run, how):
    spoil(box, shop, config := box.home / ".codex/config.toml", how)
    assert "Codex asks you to trust" in run("init", "--agent", "codex")
    assert (config.read_text(), ties(box)["shop"]["agents"]) == ("", ["codex"])
    (finding,) = inboxd.doctor()
    assert "/hooks" in finding.remedy


def test_a_worktree_whose_branch_tracks_the_config_is_left_out_alone(box, shop, run):
    git(shop, "worktree", "add", "--quiet", fix := box.home / "fix")
    spoil(box, fix, fix / ".codex/config.toml", "tracked")
    assert f"Codex will not join in {fix}" in run("init", "--agent", "codex")
    assert ((fix / ".codex/config.toml").read_text(), codex_runs(box, shop)) == ("", {"ours"})


def test_links_stay_and_our_files_do_not_show_in_a_repository_of_dotfiles(box, shop, run):
    put((dotfiles := repository(box.home / "dotfiles")) / "claude/settings.json", {})
    git(dotfiles, "add", ".")
    (box.home / ".claude").symlink_to("dotfiles/claude")
    (shop / ".codex").mkdir()
    (shop / ".codex/config.toml").symlink_to(put(box.home / "private.toml", DOTTED))
    before = files(box), git(dotfiles, "status", "--short")
    run("init", *BOTH)
    assert git(dotfiles, "status", "--short") == before[1]
    assert "inboxd-mail" in keys_of(box.home / "private.toml")["mcp_servers"]
    (blog := repository(box.home / "blog")).joinpath(".codex").symlink_to(shop / ".codex")
    assert "not this project's alone" in run("init", *BOTH, at=blog, code=1)
    run("init", "--undo", "--all")
    assert {name: each for name, each in files(box).items() if "blog" not in name} == before[0]


def test_undo_changes_nothing_while_a_file_cannot_be_put_back(box, shop, run):
    run("init")
    good = (path := shop / ".codex/hooks.json").read_text()
    put(path, good + "oops")
    before = files(box)
    assert "does not parse" in run("init", "--undo", code=78) and files(box) == before
    put(path, good)
    run("init", "--undo")
    assert not path.parent.exists()


# Runs inboxd, and does something just before the nth change that it makes to a file of interest.
STUMBLING = """
import os, sys
from inboxd.cli.main import main
left, action = int(sys.argv.pop(1)), sys.argv.pop(1)
def stumble(event, arguments):
    global left
    path = str(arguments[0]) if event in ("os.rename", "os.remove", "os.rmdir") else ""
    if path.startswith(os.environ["HOME"]) and "/teams/" not in path and os.path.lexists(path):
        if (left := left - 1) == 0:
            exec(action)
sys.addaudithook(stumble)
main()
"""


@pytest.mark.parametrize("during", ["the first run", "a later run", "undo"])
def test_a_kill_at_any_write_leaves_nothing_that_undo_cannot_take_back(box, shop, run, during):
    put(shop / ".codex/config.toml", DOTTED)
    put(shop / ".claude/settings.local.json", '{"env":{}}')
    before = files(box)
    for step in count(1):
        if during != "the first run":
            run("init", *BOTH)
        # Another state folder changes the hooks, and so nearly every file.
        options = ["--undo"] if during == "undo" else [*BOTH, "--state-dir", f"{box.state}2"]
        line = [sys.executable, "-c", STUMBLING, str(step), "os.kill(os.getpid(), 9)", "init"]
        ran = subprocess.run([*line, *options], cwd=shop, env=box.env | {"LOGNAME": "ada"})
        run("init", "--undo", "--all")
        assert files(box) == before, step
        if ran.returncode != -signal.SIGKILL:
            break
    assert (ran.returncode, step > 5) == (0, True)


@pytest.mark.parametrize("step", [1, 2, 5, 8])
def test_a_full_disk_changes_nothing(box, shop, run, step):
    put(shop / ".codex/config.toml", DOTTED)
    before, failing = files(box), f"raise OSError({errno.ENOSPC}, 'No space left')"
    program = sys.executable, "-c", STUMBLING, str(step), failing
    assert "No space left" in run("init", *BOTH, program=program, code=1)
    assert (files(box), inboxd.doctor()) == (before, [])
    assert not (box.home / ".config/inboxd/projects.json").exists()


def test_what_another_program_writes_meanwhile_is_not_lost(box, shop, run):
    config = put(box.home / ".codex/config.toml", "")
    program = sys.executable, "-c", STUMBLING, "2", f"open({str(config)!r}, 'w').write('a = 1')"
    assert "has just changed" in run("init", *BOTH, program=program, code=1)
    assert (config.read_text(), (shop / ".claude").exists()) == ("a = 1", False)
    assert not (box.home / ".config/inboxd/projects.json").exists()


def test_runs_at_the_same_moment_take_turns(box, run):
    folders = [repository(box.home / f"{each}/api") for each in "abc"]
    runs = [subprocess.Popen([INBOXD, "init", "--as=a"], cwd=each, env=box.env) for each in folders]
    assert [each.wait() for each in runs] == [0, 0, 0]
    assert (len({each["team"] for each in ties(box).values()}), inboxd.doctor()) == (3, [])


@pytest.fixture
def left_by_0_3(box, shop):
    """Release 0.3 ran twice in `shop`, and then in a bare clone and in two folders called `api`."""
    recorded = (PROJECT / "tests/recorded/init-0.3.json").read_text()
    old, new = (json.loads(recorded.replace("/home/ada", e)) for e in ("/home/ada", str(box.home)))
    git(box.home, "clone", "--quiet", "--bare", "shop", "blog/.bare")
    put(box.home / "blog/.git", "gitdir: ./.bare\n")
    for name in ("main", "fix"):
        git(box.home / "blog", "worktree", "add", "--quiet", name)
    for name in ("clientA", "clientB"):
        repository(box.home / name / "api")
    listed = json.dumps(new["projects.json"])
    for name, text in new["files"].items():
        put(box.home / name, text)
        digests = (zlib.crc32(each["files"][name].encode()) for each in (old, new))
        listed = listed.replace(*(f'"digest": {each},' for each in digests))
    put(box.home / ".config/inboxd/projects.json", listed)
    for team in ("shop", "blog", "api"):
        inboxd.create_team(team, "ada")


@pytest.mark.parametrize("is_edited", [False, True])
def test_all_mends_what_release_0_3_damaged(box, shop, run, left_by_0_3, is_edited):
    local, own = (each / ".codex/config.toml" for each in (shop, box.home))
    if is_edited:
        put(local, local.read_text() + 'model = "big"\n')
        put(own, own.read_text() + "\n[tui]\nbell = true\n")
    problems = " ".join(each.problem for each in inboxd.doctor())
    assert f"In {local}, a table" in problems and f"In {own}, a table" in problems
    assert "another release of inboxd set it up" in problems
    assert "run `inboxd init --all`" in run("send", "codex", "hello", code=3)
    assert "sandbox_mode" not in keys_of(local) and "lint" not in codex_runs(box, shop)
    chosen = [
        [each[key] for key in ("team", "agents", "approvals_to")] for each in ties(box).values()
    ]
    assert "count again" in run("init", "--all", at=box.home)
    assert [
        [e[key] for key in ("team", "agents", "approvals_to")] for e in ties(box).values()
    ] == chosen
    assert local.read_text().startswith(DOTTED) and ("model" in keys_of(local)) == is_edited
    assert keys_of(own)["approval_policy"] == "untrusted"
    assert codex_runs(box, shop) == {"lint", "ours"}
    for name in (".claude/skills/inboxd", ".claude-b/skills/inboxd", "blog/main/.claude"):
        assert (box.home / name).is_dir()
    assert not (box.home / ".qwen").exists()
    (pair,) = inboxd.doctor()
    assert pair.file == f"{box.home}/clientB/api" and "clientA/api" in pair.problem
    run("init", "api" if is_edited else "api-b", at=pair.file)
    assert inboxd.doctor() == []
    run("init", "--undo", "--all")
    assert codex_runs(box, shop) == {"lint"}


def test_what_release_0_3_set_up_can_be_undone_at_once(box, shop, run, left_by_0_3):
    run("init", "--undo", "--all")
    assert (shop / ".codex/config.toml").read_text() == DOTTED
    assert keys_of(box.home / ".codex/config.toml")["approval_policy"] == "untrusted"
    ours = re.compile(rb"inboxd(-mail|-team|@)|hook\.py|settings\.local")
    assert [name for name, each in files(box).items() if each and ours.search(each[0])] == []
    assert "team shop," in run("init")


def test_swallowed_keys_are_freed_while_codex_is_not_on_the_path(box, shop, run, left_by_0_3):
    (box.home / "bin/codex").unlink()
    run("init", env={"PATH": "/usr/bin:/bin"})
    assert keys_of(shop / ".codex/config.toml")["sandbox_mode"] == "read-only"


def test_a_tracked_file_that_release_0_3_edited_is_named(box, shop, run, left_by_0_3):
    (dotfiles := repository(box.home / "dotfiles")).joinpath("codex").mkdir()
    (box.home / ".codex").rename(dotfiles / "codex")
    (box.home / ".codex").symlink_to("dotfiles/codex")
    git(dotfiles, "add", ".")
    run("init", "--all")
    assert git(dotfiles, "diff") == ""
    assert any("inboxd init --undo" in each.remedy for each in inboxd.doctor())
    run("init", "--undo")
    assert "Codex asks you to trust" in run("init")
    assert "SessionStart" not in (box.home / ".codex/config.toml").read_text()
    assert keys_of(box.home / ".codex/config.toml")["approval_policy"] == "untrusted"


@pytest.mark.parametrize(
    ("above", "swallowed", "meant"),
    [
        ("mcp_servers.a.url = 1", "model = 2", "mcp_servers.a.url = 1\nmodel = 2"),
        ("mcp_servers.a.url = 1", "tools.search = 2", "mcp_servers.a.url = 1\ntools.search = 2"),
        ("[mcp_servers]\na.url = 1", "b.url = 2", "[mcp_servers]\na.url = 1\nb.url = 2"),
        # The user has set the key again, above.
        ("model = 3\nmcp_servers.a.url = 1", "model = 2", "model = 3\nmcp_servers.a.url = 1"),
    ],
)
def test_swallowed_keys_go_back_to_where_they_were(above, swallowed, meant):
    """In a file that had been edited, the `--undo` of release 0.3 left our table's header."""
    freed = with_swallowed_keys_freed(f"{above}\n[mcp_servers.inboxd-mail]\n{swallowed}")
    assert tomllib.loads(freed) == tomllib.loads(meant) and swallowed in freed
