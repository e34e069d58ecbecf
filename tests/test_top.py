"""The dashboard, driven by Textual's pilot on real files, and in a real tmux."""

import re
from contextlib import asynccontextmanager

import anyio
import pytest

import inboxd
from inboxd.ui.dashboard import Dashboard
from lab.sandbox import INBOXD, wait_for
from support import entry, recorded_team, send, texts, waiting

piloted = pytest.mark.anyio
HOSTILE = "[bold]x[/] [/nope] [@click=app.quit]y[/] \x1b[2J\u202e"


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Window:
    def __init__(self, pilot):
        self.pilot, self.press = pilot, pilot.press

    @property
    def text(self):
        return "\n".join(each.text for each in self.pilot.app.screen._compositor.render_strips())

    async def shows(self, *words, but_not=None):
        def is_so():
            return all(w in self.text for w in words) and not (but_not and but_not in self.text)

        with anyio.move_on_after(40):
            while not is_so():
                await self.pilot.pause(0.02)
        assert is_so(), self.text

    async def enter(self, text):
        await self.press(*text, "enter")

    async def open_first_that_needs_a_person(self):
        await self.press("shift+tab", "down", "enter")
        await self.shows("esc back")


@asynccontextmanager
async def top(*addresses, me="lead"):
    with inboxd.Observer(*addresses) as observer:
        dashboard = Dashboard(observer, addresses, me, {}, "No teams yet")
        async with dashboard.run_test(size=(80, 24), notifications=True) as pilot:
            yield Window(pilot)


def ask_permission(command="rm -r build", sender="worker"):
    payload = {"toolName": "bash", "toolInput": command}
    return inboxd.send("lead@demo", sender=sender, type="permission_request", payload=payload)[0]


@piloted
async def test_teams_mail_and_faults_show_as_they_come_and_nothing_is_marked_read(box):
    async with top() as window:
        await window.shows("No teams yet", "q quit")
        inboxd.create_team("demo", "lead", ["worker", "other"])
        send(HOSTILE, sender="[red]eve")
        await window.shows(
            "[red]eve → worker", "[bold]x[/] [/nope]", "1 unread", "▂", but_not="No te"
        )
        await window.press("up", "enter")
        await window.shows("[@click=app.quit]y[/] \\x1b[2J\\u202e", "It is unread.")
        await window.press("escape")
        box.put(b"[ damaged", "other", age=60)
        await window.shows("! ", "unreadable")
        await window.press("q")
        assert window.pilot.app.return_code == 0
    assert box.flags() == [False]


@piloted
async def test_a_members_state_follows_its_process(box, demo):
    send()
    worker = box.start("watch", "worker@demo", "--name", "w", "--mark-read", "--exec", "cat go")
    async with top("worker@demo") as window:
        await window.shows("retrying", but_not="other")
        worker.kill()
        await window.shows("unattended")


@piloted
async def test_idle_notices_fold_and_a_search_and_a_member_filter_the_rest(box, demo):
    box.put([{"from": "lead", "text": "Needle [a]"}] + [{"from": "lead", "text": "hay"}] * 600)
    inboxd.status()
    send("for the other", to="other@demo")
    send({"type": "idle_notification", "idleReason": "resting"}, to="lead@demo", sender="other")
    send({"type": "idle_notification", "result": "final answer"}, to="lead@demo", sender="other")
    async with top() as window:
        await window.shows("1 idle notice folded", "final answer", but_not="resting")
        await window.press("i")
        await window.shows("resting")
        await window.press("slash")
        await window.enter("needle [")
        await window.shows('with "needle ["', "Needle [a]", but_not="hay")
        await window.press("escape", "tab", "down", "down", "down", "enter")
        await window.shows("Conversation of other", "for the other", "final answer", but_not="hay")


@piloted
@pytest.mark.parametrize(("key", "approved"), [("a", True), ("x", False)])
async def test_a_request_is_shown_whole_and_answered_with_a_note(demo, key, approved):
    ask_permission("rm " + "x" * 200 + "END")
    async with top() as window:
        await window.shows("1 open request")
        await window.press(key)  # nothing is answered from the list
        await window.open_first_that_needs_a_person()
        await window.shows("END", "a approve")
        await window.press(key)
        await window.enter("my note")
        await window.shows("Conversation", but_not="open request")
    (verdict,) = inboxd.read("worker@demo")
    assert (verdict.approved, verdict.payload["payload"]["message"]) == (approved, "my note")


@piloted
async def test_a_long_request_is_approved_only_once_all_of_it_has_been_on_screen(box, demo):
    ask_permission("ls" + "\n" * 40 + "rm -r ~" + "\n" * 40 + "# the end")
    async with top() as window:
        await window.shows("1 open request")
        await window.open_first_that_needs_a_person()
        await window.shows("scroll through")
        await window.press("a", "enter", "end", "a", "enter", "home")
        assert box.entries() == []
        await window.press(*["pagedown"] * 5)
        await window.shows("a approve", but_not="scroll through")
        await window.press("a", "enter")
        await window.shows("Conversation", but_not="open request")
    assert inboxd.read("worker@demo")[0].approved


@piloted
async def test_a_request_that_comes_under_the_cursor_takes_no_key(box, demo):
    meant = ask_permission("meant")
    async with top() as window:
        await window.shows("1 open request")
        await window.press("shift+tab", "down")
        ask_permission("another", sender="other")
        inboxd.reply(meant, reject=True)
        await window.shows("ASKS other", but_not="ASKS worker")
        await window.press("enter", "a", "enter")
        await window.shows("esc back")
    assert [each.state for each in inboxd.requests(all=True)] == ["rejected", "open"]


@piloted
async def test_a_request_that_was_answered_meanwhile_is_not_contradicted(demo):
    request = ask_permission()
    async with top() as window:
        await window.shows("1 open request")
        await window.open_first_that_needs_a_person()
        await window.shows("a approve")
        inboxd.reply(request, reject=True)
        await window.press("a", "enter")
        await window.shows("already rejected")


@piloted
async def test_a_request_that_cannot_be_answered_here_says_where(box):
    team, request = recorded_team(box, "claude-code-2.1.358")
    box.put([request], "team-lead", team)
    async with top() as window:
        await window.shows("1 open request")
        await window.open_first_that_needs_a_person()
        await window.shows("cannot be answered from here", "terminal of", but_not="a approve")


@piloted
async def test_mail_is_sent_and_replied_to_as_the_person(box, demo):
    first = send("between two others", sender="other")
    async with top() as window:
        await window.shows("between two others")
        await window.press("up", "enter", "r")
        await window.enter("butting in")
        await window.shows("Replied")
        await window.press("s")
        await window.enter("nobody*")
        await window.enter("hi q")
        await window.shows("matches no member", "hi q")
        await window.press("escape", "s")
        await window.enter("worker")
        await window.enter("hi q")
        question = send("and you?", to="lead@demo", sender="worker")
        await window.shows("and you?")
        await window.press("escape", "up", "enter", "r")
        await window.enter("fine")
        await window.shows("lead → worker  fine")
    (joined,) = box.entries("other")
    assert (joined["from"], joined["thread"]) == ("lead", first.extra["msg_id"])
    assert texts(box.entries())[1:] == ["hi q", "fine"]
    assert box.entries()[-1]["reply_to"] == question.id


@piloted
async def test_a_mistyped_recipient_is_refused_before_the_text(demo):
    async with top() as window:
        await window.press("s", "enter")
        await window.shows("There is no name yet")
        await window.press(*"wroker", "enter")
        await window.shows("Send to", "did you mean 'worker'?")


@piloted
async def test_sending_needs_a_name(demo):
    async with top(me=None) as window:
        await window.press("s")
        await window.shows("--as NAME")


@piloted
@pytest.mark.parametrize(("key", "after"), [("t", (2, 0)), ("d", (1, 0))])
async def test_a_dead_delivery_is_retried_or_dropped_and_no_other(box, demo, key, after):
    box.run("watch", "--name", "stopped", "--once")
    send()
    box.run("watch", "--name", "w", "--once", "--exec", "echo the cause; exit 65", code=1)
    async with top() as window:
        await window.shows("1 DEAD", "1 dead message")
        await window.open_first_that_needs_a_person()
        await window.shows("exit 65  the cause", "t retry")
        await window.press(key)
        await window.shows("Conversation", but_not="DEAD")
    assert waiting() == after


@pytest.mark.parametrize("env", [[], ["NO_COLOR=1"]])
def test_in_a_real_terminal_it_uses_only_the_terminals_own_colours(box, demo, tmux, env):
    ask_permission()
    box.put([entry()] * 50)  # so that there is a scroll bar
    tmux("new-session", "-d", "-x", "80", "-y", "24", "env", *env, INBOXD, "top")
    wait_for(lambda: "rm -r build" in tmux("capture-pane", "-p"))
    codes = set(
        ";".join(re.findall(r"\x1b\[([\d;]+)m", tmux("capture-pane", "-p", "-e"))).split(";")
    )
    colours = {code for code in codes if int(code) >= 30} - {"39", "49"}
    assert colours <= (set() if env else {"31", "32", "33", "34", "35", "36"})
    tmux("send-keys", "q")
    wait_for(lambda: not tmux("list-sessions", check=False))


def test_without_a_terminal_it_says_what_to_use(box):
    assert "inboxd watch" in box.run("top", code=2).stderr
