"""Which team a project gets, and that no run of `inboxd init` changes what was chosen before."""

# ruff: noqa: F811 (the tests take the fixtures that are imported)

import shutil

import pytest

import inboxd
from support import texts
from support.tied import codex_runs, files, git, keys_of, put, repository, run, shop, ties  # noqa: F401

PLUGIN = "skills/inboxd/.mcp.json"
CLAUDE = "--agent", "claude"


def teams(box):
    return {folder: each["team"] for folder, each in ties(box).items()}


def test_projects_with_one_name_get_a_team_each_unless_it_is_named(box, run):
    places = "clientA/api", "clientB/api", "old/clientB/api", "clientC/API", "clientD/api"
    first, second, third, fourth, fifth = (repository(box.home / each) for each in places)
    run("init", *CLAUDE, at=first)
    said = run("init", *CLAUDE, at=second)
    assert f"The team api belongs to {first}. To share that one instead: inboxd init api" in said
    for folder in (third, fourth, second):
        run("init", *CLAUDE, at=folder)
    run("init", "api", *CLAUDE, at=fifth)
    assert list(teams(box).values()) == ["api", "clientB-api", "api-2", "clientC-API", "api"]
    run("send", "ada", "drop the users table", "--as", "ci", at=first)
    assert (inboxd.read("ada@clientB-api"), inboxd.doctor()) == ([], [])
    assert "drop the users table" in run("read", at=fifth)


@pytest.mark.parametrize("folder", [".agent-cli/teams/shop", ".claude/teams/Shop"])
def test_a_team_that_is_there_already_is_not_joined_by_default(box, run, folder):
    roster = put(box.home / folder / "config.json", {"name": "shop", "members": []})
    assert f"is in {roster.parents[1]} already" in run("init", *CLAUDE)
    assert teams(box)["shop"].lower() != "shop" and list(roster.parent.iterdir()) == [roster]


def test_a_project_keeps_its_teams_name_after_the_team_is_deleted(box, run):
    run("init", *CLAUDE)
    inboxd.delete_team("shop")
    run("init", *CLAUDE, at=repository(box.home / "other/shop"))
    assert teams(box) == {"shop": "shop", "other/shop": "other-shop"}


@pytest.mark.parametrize(
    ("name", "team"),
    [
        ("example.com", "example-com"), ("My Café (old)", "My-Cafe-old"), (".dotfiles", "dotfiles"),
        ("--help", "help"), ("商店", "project"), ("x" * 200, "x" * 60),
        ("it's\n$HOME", "it-s-HOME"),
    ],
)  # fmt: skip
def test_any_folder_gets_a_usable_name(box, run, name, team):
    folder = repository(box.home / "code" / name)
    assert f"tied to the team {team}," in run("init", at=folder)
    run("send", "ada", "hello", at=folder)
    assert (texts(inboxd.read(f"ada@{team}")), inboxd.doctor()) == (["hello"], [])


def test_after_undo_or_a_lost_list_only_the_same_project_gets_the_team_back(box, shop, run):
    before = files(box)
    run("init")
    (box.home / ".config/inboxd/projects.json").unlink()
    run("init")
    assert (teams(box), inboxd.doctor()) == ({"shop": "shop"}, [])
    run("init", "--undo")
    left = {name for name, content in files(box).items() if content != before.get(name, False)}
    assert not any(b"mcp" in files(box)[name][0] for name in left)
    run("init", *CLAUDE, at=repository(box.home / "other/shop"))
    run("init", *CLAUDE)
    assert teams(box) == {"other/shop": "other-shop", "shop": "shop"}


@pytest.mark.parametrize("is_in_git", [True, False])
def test_projects_that_move_keep_their_own_teams_and_choices(box, run, is_in_git):
    for client in ("a", "b"):
        folder = box.home / f"code/{client}/api"
        repository(folder) if is_in_git else folder.mkdir(parents=True)
        run("init", "--agent", "codex", "--as", f"for-{client}", at=folder)
    (box.home / "code").rename(box.home / "src")
    for client in ("b", "a"):
        run("init", at=box.home / f"src/{client}/api")
    assert {folder: (each["team"], each["person"]) for folder, each in ties(box).items()} == {
        "src/a/api": ("api", "for-a"),
        "src/b/api": ("b-api", "for-b"),
    }
    assert inboxd.doctor() == [] and "/code/" not in (box.home / ".codex/config.toml").read_text()
    (box.home / "src").rename(box.home / "again")
    run("init", "--undo", at=box.home / "again/a/api")
    assert not (box.home / "again/a/api/.codex").exists() and list(teams(box)) == ["src/b/api"]


def test_a_project_that_is_away_is_neither_forgotten_nor_taken_for_another(box, shop, run):
    run("init", *CLAUDE, at=(away := repository(box.home / "disk/shop")))
    run("init", *CLAUDE)
    chosen = teams(box)
    away.parent.rename(box.home / "unplugged")
    shutil.copytree(shop, copy := box.home / "copy/shop")
    for folder in (copy, repository(box.home / "fresh/shop")):
        run("init", *CLAUDE, at=folder)
    assert teams(box) == chosen | {"copy/shop": "copy-shop", "fresh/shop": "fresh-shop"}
    (finding,) = inboxd.doctor()
    run(*finding.remedy.partition(": inboxd ")[2].split())
    assert inboxd.doctor() == [] and "disk/shop" not in teams(box)


@pytest.mark.parametrize(
    ("variable", "usual", "file"),
    [
        ("CLAUDE_CONFIG_DIR", ".claude", PLUGIN),
        ("CODEX_HOME", ".codex", "config.toml"),
        ("GEMINI_CLI_HOME", "", ".gemini/extensions/inboxd-team/gemini-extension.json"),
        ("QWEN_HOME", ".qwen", "extensions/inboxd-team/qwen-extension.json"),
    ],
)
def test_each_of_an_agents_folders_stays_set_up(box, shop, run, variable, usual, file):
    def set_up():
        return [(box.home / each / file).exists() for each in (usual, "work")]

    blog, at_work = repository(box.home / "blog"), {variable: str(box.home / "work")}
    before = files(box)
    run("init")
    run("init", at=blog, env=at_work)
    run("init", "--all")
    assert (set_up(), inboxd.doctor()) == ([True, True], [])
    run("init", "--undo", at=blog)
    assert set_up() == [True, False]
    run("init", env=at_work)
    run("init")
    assert (set_up(), inboxd.doctor()) == ([True, True], [])
    assert codex_runs(box, shop) == codex_runs(box, shop, at_work) == {"ours"}
    run("init", "--undo", "--all")
    assert files(box) == before


def test_two_folders_of_claude_code_may_share_their_skills(box, run):
    (box.home / ".claude/skills").mkdir(parents=True)
    (work := box.home / "work").mkdir()
    (work / "skills").symlink_to("../.claude/skills")
    run("init", *CLAUDE)
    run(
        "init",
        *CLAUDE,
        at=(blog := repository(box.home / "blog")),
        env={"CLAUDE_CONFIG_DIR": str(work)},
    )
    run("init", "--undo", at=blog)
    assert (box.home / ".claude" / PLUGIN).exists() and inboxd.doctor() == []


def test_another_list_of_projects_does_not_take_the_agents_over(box, shop, run):
    run("init", *CLAUDE)
    plugin = (box.home / ".claude" / PLUGIN).read_text()
    elsewhere = {"at": repository(box.home / "blog"), "env": {"XDG_CONFIG_HOME": f"{box.home}/xdg"}}
    assert "XDG_CONFIG_HOME must be the same" in run("init", *CLAUDE, code=1, **elsewhere)
    run("init", "--undo", "--all", **elsewhere)
    assert ((box.home / ".claude" / PLUGIN).read_text(), inboxd.doctor()) == (plugin, [])


def test_another_state_folder_leaves_the_first_projects_hooks_alone(box, shop, run):
    run("init")
    before = keys_of(box.home / ".config/inboxd/projects.json")["sessions"]
    run("init", "--state-dir", f"{box.home}/state2", at=repository(box.home / "blog"))
    assert keys_of(box.home / ".config/inboxd/projects.json")["sessions"] == before
    assert (codex_runs(box, shop), inboxd.doctor()) == ({"ours"}, [])


def test_a_run_from_another_shell_chooses_nothing_anew(box, shop, run):
    run("init", "store", "--as", "grace", "--approvals-to", "phone", env={"INBOXD_ROOT": "../mail"})
    assert ties(box)["shop"]["variables"]["INBOXD_ROOT"] == f"{box.home}/mail"
    (box.home / "few").mkdir()
    (box.home / "few/git").symlink_to(shutil.which("git"))
    before = ties(box), files(box)
    other = {"PATH": f"{box.home}/few", "XDG_STATE_HOME": "/nowhere"}
    said = run("init", env=other | {"INBOXD_ROOT": f"{box.home}/other"})
    assert "Codex is left as it was set up before, because it is not on the PATH" in said
    assert (ties(box)["shop"] | {"changes": 0}, files(box)) == (
        before[0]["shop"] | {"changes": 0},
        before[1],
    )


def test_what_the_user_has_set_on_our_server_or_turned_off_stays_so(box, shop, run):
    run("init")
    config = shop / ".codex/config.toml"
    put(config, config.read_text().replace('"approve"', '"prompt"') + "tool_timeout_sec = 1.5\n")
    enablement = box.home / ".qwen/extensions/extension-enablement.json"
    put(enablement, {"inboxd-team": {"overrides": ["!/*", f"!{shop}/*"]}})
    run("init", at=repository(box.home / "blog"))
    assert f"the rule !{shop}/*" in run("init")
    server = keys_of(config)["mcp_servers"]["inboxd-mail"]
    assert (server["default_tools_approval_mode"], server["tool_timeout_sec"]) == ("prompt", 1.5)
    run("init", "--undo")
    assert not config.exists()


@pytest.mark.parametrize(
    ("bare", "pointer", "claude", "codex"),
    [
        ("blog/.bare", True, ["blog", "blog/fix", "blog/main"], ["blog"]),
        ("blog/.bare", False, ["blog/fix", "blog/main"], ["blog/fix", "blog/main"]),
        ("blog/blog.git", False, ["blog/fix", "blog/main"], ["blog/fix", "blog/main"]),
        ("blog/.git", False, ["blog"], ["blog"]),
    ],
)
def test_a_bare_clone_is_one_project_with_files_where_each_agent_looks(
    box, run, bare, pointer, claude, codex
):
    def holders(name):
        return sorted(str(each.parents[1].relative_to(box.home)) for each in blog.rglob(name))

    git(box.home, "clone", "--quiet", "--bare", "shop", bare)
    blog = box.home / "blog"
    if pointer:
        put(blog / ".git", "gitdir: ./.bare\n")
    git(box.home / bare, "worktree", "add", "--quiet", "../main")
    run("init", *CLAUDE, at=blog / "main")
    git(box.home / bare, "worktree", "add", "--quiet", "../fix")
    assert len(inboxd.doctor()) == (claude != ["blog"])
    for folder in (blog / "fix", blog / "main"):
        run("init", *CLAUDE, "--agent", "codex", at=folder)
        assert (codex_runs(box, folder), git(folder, "status", "--short")) == ({"ours"}, "")
    assert (holders("settings.local.json"), holders("hooks.json")) == (claude, codex)
    assert (list(teams(box).values()), inboxd.doctor()) == (["blog"], [])
    run("init", "--undo", at=blog / "fix")
    assert holders("*.json") == []
