"""`inboxd init`: what it changes and puts back, and what a command means in a project."""

# ruff: noqa: F811 (the tests take the fixtures that are imported)

import json
import shutil
import sys
import tomllib
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
import pytest

import inboxd
from inboxd.agents.terminal.member import hold_mail
from inboxd.values.address import Address
from support import script, send, texts
from support.tied import LINT, files, git, keys_of, put, repository, run, shop, ties  # noqa: F401

THEIR_CODEX_CONFIG = '# Mine\nmodel = "big"  # and costly\nthread_unload_delay_secs = 5\n'


def test_init_lists_what_it_touched_and_undo_puts_each_byte_back(box, shop, run):
    put(shop / ".codex/config.toml", THEIR_CODEX_CONFIG)
    put(box.home / ".codex/config.toml", THEIR_CODEX_CONFIG).chmod(0o600)
    put(shop / ".claude/settings.local.json", {"permissions": {"allow": ["Bash(ls)"]}})
    before = files(box)
    run("init", "--print")
    assert (files(box), inboxd.list_teams()) == (before, [])
    said = run("init")
    changed = [
        name for name, content in files(box).items() if content and content != before.get(name)
    ]
    assert len(changed) > 12 and all(f"{box.home}/{name}\n" in said for name in changed)
    assert (git(shop, "status", "--short"), inboxd.show_team("shop").leader) == ("", "ada")
    assert "# and costly" in (shop / ".codex/config.toml").read_text()
    once = files(box)
    assert "Changed" not in run("init")
    assert (files(box), inboxd.doctor()) == (once, [])
    run("init", "--undo")
    assert files(box) == before


@pytest.mark.parametrize("content", [None, "", "gitdir: gone"])
def test_a_dot_git_that_git_does_not_take_makes_no_repository(box, shop, run, content):
    (notes := box.home / "outside/notes").mkdir(parents=True)
    (inside := shop / "inside").mkdir()
    for stray in (notes.parent / ".git", notes / ".git", inside / ".git"):
        stray.mkdir() if content is None else stray.write_text(content)
    assert f"{notes} is tied to the team notes" in run("init", "--agent", "codex", at=notes)
    assert not list(notes.parent.rglob("exclude"))
    (notes / ".git").rmdir() if content is None else (notes / ".git").unlink()
    run("init", "--undo", at=notes)
    assert f"{notes} is tied" in run("init", "--agent", "codex", at=notes)
    run("init", "--agent", "codex")
    run("send", "ada", "hello", at=inside)
    assert texts(inboxd.read("ada@shop")) == ["hello"]


def test_undo_keeps_what_the_user_has_changed_since_and_only_our_hooks_are_trusted(box, shop, run):
    hooks = put(shop / ".codex/hooks.json", {"hooks": {"Stop": [LINT]}})
    config = put(shop / ".codex/config.toml", THEIR_CODEX_CONFIG)
    run("init", "--agent", "codex")
    trusted = tomllib.loads((box.home / ".codex/config.toml").read_text())["hooks"]["state"]
    assert (f"{hooks}:Stop:0:0" in trusted, f"{hooks}:Stop:1:0" in trusted) == (False, True)
    config.write_text(config.read_text() + "\n[tui]\n# later\nbell = true\n")
    put(hooks, json.loads(hooks.read_text()) | {"later": 1})
    assert inboxd.doctor() == []
    run("init", "--undo")
    assert json.loads(hooks.read_text()) == {"hooks": {"Stop": [LINT]}, "later": 1}
    assert tomllib.loads(config.read_text()) == tomllib.loads(THEIR_CODEX_CONFIG) | {
        "tui": {"bell": True}
    }
    assert "# and costly" in config.read_text() and "# later" in config.read_text()


def test_projects_are_undone_one_at_a_time_and_the_last_takes_launchs_files(box, shop, run):
    (blog := box.home / "blog").mkdir()
    before = files(box)
    run("launch", "gemini", "--as", "a@elsewhere")
    for folder in (shop, blog):
        run("init", at=folder)
    run("init", "--undo")
    enabled = json.loads((box.home / ".gemini/extensions/extension-enablement.json").read_text())
    assert enabled == {"inboxd-team": {"overrides": ["!/*", f"{blog}/*"]}}
    assert "is no project" in run("init", "--undo", code=3)
    run("init", "--undo", "--all")
    assert {
        name for name, content in files(box).items() if content != before.get(name, False)
    } == set()


def test_in_a_project_a_command_needs_no_team_and_no_sender(box, shop, run):
    run("init", "--agent", "qwen")
    git(shop, "worktree", "add", "--quiet", "../fix")
    (deep := shop / "src/deep").mkdir(parents=True)
    run("team", "join", "coder")
    for place in (shop, deep, box.home / "fix"):
        run("send", "coder", place.name, at=place, env={"PATH": ""})  # so no git can be run
    run("send", "ada", "hello", "--as", "coder")
    assert [(each.sender, each.text) for each in inboxd.log("coder@shop")] == [
        ("ada", name) for name in ("shop", "deep", "fix")
    ]
    assert "hello" in run("read") and "deep" in run("watch", "coder", "--once")
    git(box.home, "clone", "--quiet", "shop", "shop/vendor")
    for place in (box.home, shop / "vendor"):
        assert "say who you are" in run("send", "coder@shop", "hi", at=place, code=2)
    for marks in ({"GEMINI_CLI": "1"}, {"CLAUDE_PID": "1"}, {"CODEX_THREAD_ID": "a"}):
        assert "--as" in run("send", "coder", "hi", env=marks, code=2)


def test_doctor_says_when_to_run_init_again(box, shop, run):
    def mended(cause, at=shop):
        (finding,) = inboxd.doctor()
        assert cause in finding.problem and "inboxd init" in finding.remedy
        run("init", "shop", at=at)
        assert inboxd.doctor() == []

    run("init")
    git(shop, "worktree", "add", "--quiet", "../fix")
    assert "fix, run `inboxd init` there" in run("send", "codex", "hello", code=3)
    mended("new worktree")
    assert (box.home / "fix/.codex/config.toml").exists()
    git(shop, "worktree", "remove", "../fix")
    assert inboxd.doctor() == []
    shutil.rmtree(box.home / ".claude/skills")
    mended("has gone")
    put(shop / ".claude/settings.local.json", {"enabledPlugins": {"inboxd@skills-dir": False}})
    mended("has been changed")
    path = Path(box.home / ".config/inboxd/projects.json")
    put(path, keys_of(path) | {"projects": [ties(box)["shop"] | {"needs": ["/an/old/python"]}]})
    mended("/an/old/python")
    mended("moved", at=(moved := shop.rename(box.home / "store")))
    run("init", "--undo", at=moved)
    assert not (moved / ".codex").exists()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (".claude/settings.json", {"disableAllHooks": True}, "Claude Code will not run"),
        ("shop/.claude/settings.json", {"disableAllHooks": True}, "disableAllHooks"),
        (".codex/config.toml", "features.hooks = false\n", "Codex finds none of inboxd's hooks"),
        (".codex/config.toml", 'projects."SHOP".trust_level = "untrusted"\n', "untrusted"),
        (".gemini/settings.json", '// mine\n{"hooksConfig": {"enabled": false}}', "Gemini CLI"),
        ("shop/.gemini/settings.json", {"hooksConfig": {"disabled": ["inboxd"]}}, "Gemini CLI"),
        (".gemini/trustedFolders.json", '{"SHOP": "DO_NOT_TRUST"}', "DO_NOT_TRUST"),
        (".qwen/settings.json", {"disableAllHooks": True}, "Qwen Code will not run"),
    ],
)
def test_init_and_doctor_name_a_setting_that_turns_our_hooks_off(
    box, shop, run, name, content, cause
):
    path = put(box.home / name, content)
    put(path, path.read_text().replace("SHOP", str(shop)))
    assert cause in run("init")
    (finding,) = inboxd.doctor()
    assert cause in finding.problem


def test_the_nearest_of_claude_codes_settings_counts(box, shop, run):
    put(box.home / ".claude/settings.json", {"disableAllHooks": True})
    put(shop / ".claude/settings.local.json", {"disableAllHooks": False})
    run("init", "--agent", "claude")
    assert inboxd.doctor() == []


@pytest.mark.parametrize("how", ["moved", "turned off", "server off"])
def test_doctor_asks_codex_whether_it_trusts_our_hooks(box, shop, run, how):
    run("init", "--agent", "codex")
    hooks, config = shop / ".codex/hooks.json", box.home / ".codex/config.toml"
    if how == "moved":
        keys = keys_of(hooks)
        keys["hooks"]["Stop"].insert(0, LINT)
        put(hooks, keys)
    else:
        config = config if how == "turned off" else shop / ".codex/config.toml"
        put(config, config.read_text() + "enabled = false\n")
    (finding,) = inboxd.doctor()
    assert finding.problem.startswith("Codex") and "inboxd init" in finding.remedy
    run("init")
    assert inboxd.doctor() == []


def test_all_mends_each_project_and_one_that_fails_stops_no_other(box, shop, run):
    assert "no projects" in run("init", "--all")
    others = [repository(box.home / name) for name in ("blog", "gone", "wiki")]
    for folder in (*others, shop):
        run("init", "--agent", "claude", "--as", f"{folder.name}-owner", at=folder)
        shutil.rmtree(folder / ".claude")
    shutil.rmtree(box.home / "gone")
    shutil.rmtree(team := box.home / ".agent-cli/teams/blog")
    put(team, "a file where the team was")
    before = files(box)
    assert "Would change" in run("init", "--all", "--print") and files(box) == before
    said = run("init", "--all", at=box.home, code=1)
    assert "gone has been moved or removed" in said and f"inboxd: {others[0]}: " in said
    assert [Path(each.file).name for each in inboxd.doctor()] == ["blog", "gone"]
    assert [(each["team"], each["person"], each["agents"]) for each in ties(box).values()] == [
        (name, f"{name}-owner", ["claude"]) for name in ("blog", "gone", "wiki", "shop")
    ]
    assert "--all keeps" in run("init", "--all", "--as", "bob", code=2)


def test_a_damaged_list_of_projects_stops_no_command_and_is_named(box, demo, run):
    put(box.home / ".config/inboxd/projects.json", "{")
    assert "it is damaged" in run("send", "worker@demo", "hello", "--as", "lead")
    assert (texts(box.entries()), [each.kind for each in inboxd.doctor()]) == (
        ["hello"],
        ["project"],
    )


def test_a_team_needs_no_leader_and_launch_warns_of_a_mistyped_one(box, run):
    run("team", "create", "solo")
    assert inboxd.show_team("solo").leader == "ada"
    run("init", "--agent", "qwen", "--as", "grace")
    assert "this project's team is 'shop'" in run("launch", "qwen", "--as", "coder@shpo")
    assert "Added qwen-" in run("launch", "qwen")


def test_a_deleted_team_leaves_only_a_hook_that_is_owed_mail(box, demo):
    async def as_an_agents_host():
        async with AsyncExitStack() as stack:
            await hold_mail(stack, Address("worker", "demo"), inboxd.settings())

    anyio.run(as_an_agents_host)
    for name, address in (("owed", "worker"), ("idle", "other")):
        box.run("watch", f"{address}@demo", "--once", "--name", name)
    box.run("watch", "*@*", "--once", "--name", "all")
    send()
    inboxd.status()
    inboxd.delete_team("demo", force=True)
    assert [each.name for each in inboxd.status().subscriptions] == ["owed", "all"]


ON_A_MAC = """
import types
from inboxd.mailbox import settings
settings.sys = types.SimpleNamespace(platform="darwin")
from inboxd.__main__ import main
main()
"""


def test_on_a_mac_all_projects_are_undone_whichever_list_has_them(box, shop, run):
    other = repository(box.home / "other")
    before = files(box)
    run("init", "--agent", "claude")
    library = box.home / "Library/Application Support"
    run("init", "--agent", "codex", at=other, env={"XDG_CONFIG_HOME": str(library)})
    run("init", "--undo", "--all", program=(sys.executable, "-c", ON_A_MAC))
    shutil.rmtree(library.parent)
    assert files(box) == before


def test_a_version_that_we_cannot_serve_is_named_and_left_untouched(box, shop, run):
    script(box, "bin/qwen", "echo 7.0.1")
    assert "Qwen Code cannot be set up, because it is version 7.0.1" in run("init")
    assert not (box.home / ".qwen").exists()
    script(box, "bin/gemini", "echo 3.1.0")  # it is upgraded later
    problems = " ".join(each.problem for each in inboxd.doctor())
    assert "Gemini CLI may get no mail, because it is version 3.1.0" in problems
    assert "Qwen Code could not be set up, because it is version 7.0.1" in problems
    before = files(box)
    assert "Gemini CLI is left as it was" in run("init")
    assert files(box) == before
