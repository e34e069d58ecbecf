"""The dashboard, driven by Textual's pilot on real files, and in a real tmux."""

import re
from contextlib import asynccontextmanager

import anyio
import pytest
from textual.events import Paste
from textual.notifications import Notify

import inboxd
from inboxd.api.person import Person
from inboxd.mailbox import speakers
from inboxd.ui.dashboard import Dashboard, observer_for
from inboxd.values.address import Address, Inbox
from lab.sandbox import INBOXD, wait_for
from support import entry, recorded_team, script, send, texts, waiting

piloted = pytest.mark.anyio
HOSTILE = "[bold]x[/] [/nope] [@click=app.quit]y[/] \x1b[2J\u202e"


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Window:
    def __init__(self, pilot, toasts):
        self.pilot, self.press, self.toasts = pilot, pilot.press, toasts

    @property
    def text(self):
        return "\n".join(each.text for each in self.pilot.app.screen._compositor.render_strips())

    async def shows(self, *words, but_not=None):
        def is_so():
            seen = "\n".join([self.text, *self.toasts])  # on a busy machine a toast may be over
            return all(w in seen for w in words) and not (but_not and but_not in self.text)

        with anyio.move_on_after(40):
            while not is_so():
                await self.pilot.pause(0.02)
        assert is_so(), self.text
        self.toasts.clear()

    async def enter(self, text):
        await self.press(*text, "enter")

    async def open_first_that_needs_a_person(self):
        await self.press("enter")
        await self.shows("esc back")


@asynccontextmanager
async def top(*addresses, me="lead", size=(80, 24)):
    own = [Address.parse(me, "*")] if me else []
    with observer_for(addresses, own, {}) as observer:
        dashboard = Dashboard(observer, addresses, Person(own, {}), "No teams yet")
        toasts = []

        def note(message):
            if isinstance(message, Notify):
                toasts.append(message.notification.message)

        async with dashboard.run_test(size=size, notifications=True, message_hook=note) as pilot:
            yield Window(pilot, toasts)


@pytest.fixture
def terminal(tmux):
    """Starts the dashboard in tmux, and gives a wait for words on its screen."""

    def shows(*words, but_not=None):
        def is_so():
            text = tmux("capture-pane", "-p")
            return all(each in text for each in words) and not (but_not and but_not in text)

        try:
            wait_for(is_so)
        except AssertionError:
            pytest.fail(tmux("capture-pane", "-p"))

    def start(*args, folder="."):
        tmux("new-session", "-d", "-x", "80", "-y", "24", "-c", folder, INBOXD, "top", *args)
        shows("q quit", "Members")
        return shows

    return start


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
        await window.shows("not running")


@piloted
async def test_idle_notices_fold_and_a_search_and_a_member_filter_the_rest(box, demo):
    box.put([{"from": "lead", "text": "Needle [a]"}] + [{"from": "lead", "text": "hay"}] * 600)
    inboxd.status()
    send("for the other", to="other@demo")
    send({"type": "idle_notification", "idleReason": "resting"}, to="lead@demo", sender="other")
    send({"type": "idle_notification", "result": "final answer"}, to="lead@demo", sender="other")
    async with top(me=None) as window:
        await window.shows("1 idle notice folded", "final answer", but_not="resting")
        await window.press("i")
        await window.shows("resting")
        await window.press("slash")
        await window.enter("needle [")
        await window.shows('with "needle ["', "Needle [a]", but_not="hay")
        await window.press("escape", "tab", "down", "enter")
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
        await window.press("a", "enter", "escape", "end", "a", "enter", "escape", "home", "a")
        await window.enter("ok")
        await window.shows("Not yet")
        assert box.entries() == []
        await window.press(*["pagedown"] * 5)
        await window.shows("# the end", but_not="scroll through")
        await window.press("enter")
        await window.shows("Conversation", but_not="open request")
    assert inboxd.read("worker@demo")[0].approved


@piloted
async def test_a_request_that_comes_under_the_cursor_takes_no_key(box, demo):
    meant = ask_permission("meant")
    async with top() as window:
        await window.shows("1 open request")
        await window.press("down")
        ask_permission("another", sender="other")
        inboxd.reply(meant, reject=True)
        await window.shows("ASKS other", but_not="ASKS worker")
        await window.press("enter")
        await window.shows("has gone", but_not="esc back")
        await window.press("a", "enter")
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
async def test_inside_an_agent_it_shows_the_persons_mail_and_does_nothing_with_it(
    box, demo, monkeypatch
):
    speakers.mark_person(Inbox(str(box.root), "demo", "lead"))
    ask_permission()
    monkeypatch.setenv("CODEX_THREAD_ID", "1")
    async with top() as window:
        await window.shows("1 open request")
        await window.open_first_that_needs_a_person()
        await window.shows("a approve")
        await window.press("a", "enter")
        await window.shows("inside a coding agent")
    assert (box.flags("lead"), box.entries("worker")) == ([False], [])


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
        await window.shows("Sent to other")
        await window.press("s")
        await window.enter("nobody*")
        await window.enter("hi q")
        await window.shows("matches no member", "hi q")
        await window.press("escape", "s")
        await window.enter("worker")
        await window.enter("hi q")
        question = send("and you?", to="lead@demo", sender="worker")
        await window.shows("NEW  worker → lead  and you?")
        await window.press("escape", "enter", "r")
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


def members_in(window):
    rows = window.text.split("Conversation")[0].splitlines()[1:-1]
    return [row.split()[0] for row in rows]


@pytest.fixture
def crowd(box):
    """Fifteen members, of whom the first five by name are a finished team."""
    inboxd.create_team("a-old", "m1", ["m2", "m3", "m4", "m5"])
    box.put([entry(age=7200)], "m2", "a-old")
    inboxd.create_team("shop", "lead", ["away", "idler", "stuck", "worker"])
    inboxd.create_team("web", "lead", ["w1", "w2", "w3", "w4"])
    with inboxd.Reporter("test") as reporter:
        reporter.describe("idler@shop", state="idle")
        reporter.describe(
            "worker@shop", state="busy", agent="codex", folder=f"{box.home}/code/shop", branch="tax"
        )
        reporter.describe(
            "stuck@shop", reason="dialog", detail="Claude Code waits for an answer in its window",
            agent="claude", folder=f"{box.home}/a/long/way/down/to/shop-login",
            branch="fix/the-login-page",
        )  # fmt: skip
        reporter.describe("w4@web", state="busy")
        yield reporter


@piloted
async def test_members_come_in_order_of_need_and_a_finished_team_is_folded(crowd):
    send(to="w2@web")
    async with top() as window:
        await window.shows("1 blocked, 2 busy, 1 idle, 4 not running (1 with mail), 1 team folded")
        assert members_in(window)[:5] == [
            "stuck@shop", "worker@shop", "w4@web", "idler@shop", "w2@web"
        ]  # fmt: skip
        assert re.search(r"stuck@shop +blocked: dialog +claude +….*login +fix/the", window.text)
        assert re.search(r"worker@shop +busy +codex +~/code/shop +tax", window.text)
        await window.shows("▸ a-old  finished, 5 members, 1 unread", but_not="m1@a-old")
        await window.press("tab", "enter")
        await window.shows("Conversation of stuck", "waits for an answer in")
        await window.press("end", "enter", "end")
        await window.shows("▾ a-old", "m5@a-old")


@piloted
async def test_a_wide_screen_shows_each_member_whole(crowd):
    async with top(size=(180, 40)) as window:
        await window.shows("~/a/long/way/down/to/shop-login  fix/the-login-page  Claude Code waits")


@piloted
async def test_a_team_is_not_folded_while_recent_mail_waits_in_it(crowd):
    async with top() as window:
        await window.shows("▸ a-old")
        send(to="m3@a-old", sender="m1")
        await window.shows("m3@a-old", but_not="finished")


@piloted
async def test_the_members_that_do_not_fit_are_counted(box, crowd):
    for number in range(5):
        inboxd.join_team(f"extra{number}@web")
    async with top() as window:
        await window.shows("↓4 more. Members: 1 blocked")


@piloted
async def test_a_member_that_has_died_with_mail_is_named_in_the_title(box, demo):
    box.start("watch", "worker@demo", "--name", "w", "--mark-read").kill()
    send()
    async with top() as window:
        await window.shows("(1 with mail)")
        assert window.pilot.app.title == "inboxd: worker stopped"


@piloted
async def test_enter_opens_a_new_request_although_it_has_opened_other_mail_before(demo):
    send()
    async with top() as window:
        await window.press("enter", "escape")
        ask_permission()
        send("later")
        await window.shows("ASKS", "later")
        await window.press("enter")
        await window.shows("a approve")


@piloted
@pytest.mark.parametrize("size", [(20, 6), (40, 10)])
async def test_a_tiny_screen_still_works(crowd, size):
    send(to="lead@shop", sender="worker")
    async with top(size=size) as window:
        await window.press("enter")
        await window.shows("hello")


@piloted
@pytest.mark.parametrize(("tabs", "priority"), [(0, None), (1, "urgent"), (2, "quiet"), (3, None)])
async def test_a_name_is_completed_and_a_priority_chosen(box, crowd, tabs, priority):
    async with top(me="lead@shop") as window:
        await window.press("s", "w")
        await window.shows("worker w4@web w1@web")
        await window.press("tab", "tab", "enter", "h", *["tab"] * tabs)
        await window.shows("To w4@web, as lead@shop" + (f" [{priority}]" if priority else " (Tab"))
        await window.enter("i")
        await window.shows("Sent to w4.")
    (sent,) = box.entries("w4", "web")
    assert (sent["text"], sent["from_team"], sent.get("priority")) == ("hi", "shop", priority)


@piloted
async def test_an_agents_kind_will_do_for_a_name_and_a_blocked_recipient_is_named(box, crowd):
    async with top(me="lead@shop") as window:
        await window.press("s")
        await window.enter("claude")
        await window.enter("hi")
        await window.shows("Sent to stuck. stuck is blocked")
    assert texts(box.entries("stuck", "shop")) == ["hi"]


@piloted
async def test_a_pasted_text_keeps_its_lines_and_is_never_taken_for_keys(box, demo):
    async with top() as window:
        window.pilot.app.post_message(Paste("q"))
        await window.press("s", "w", "tab", "enter")
        window.pilot.app.post_message(Paste("one\r\n\ttwo\rthree"))
        await window.press("enter")
        await window.shows("Sent to worker")
    assert texts(box.entries()) == ["one\n\ttwo\nthree"]


@piloted
async def test_the_last_message_is_unsent_from_all_who_have_not_had_it(box, demo):
    async with top() as window:
        await window.press("u")
        await window.shows("You have sent nothing yet")
        await window.press("s", "*", "enter")
        await window.enter("oops")
        await window.shows("Sent to 2 members")
        assert texts(inboxd.read("other@demo")) == ["oops"]
        await window.press("u")
        await window.enter("no")
        await window.shows("Press Enter with no text")
        await window.press("backspace", "backspace", "enter")
        await window.shows("Too late to unsend", "other@demo", "lead → worker  [unsent] oops")
    assert inboxd.read("worker@demo") == []


@piloted
async def test_an_open_message_is_erased_from_the_screen_too(box, demo):
    send("s3cret", sender="other")
    async with top() as window:
        await window.press("enter", "u")
        await window.enter("erase")
        await window.shows("Unsent. Erased.", "[erased]", but_not="s3cret")
    assert box.entries() == []


@piloted
async def test_mail_that_is_taken_back_elsewhere_changes_on_the_screen(box, demo):
    had = send("too late", to="other@demo")
    inboxd.ack(had)
    secret = send("s3cret", sender="lead")
    async with top() as window:
        await window.shows("s3cret", "too late")
        inboxd.unsend(secret)
        await window.shows("[unsent] s3cret")
        inboxd.unsend(secret, erase=True)
        await window.shows("lead → worker  [erased]", but_not="s3cret")
        await window.press("u")
        await window.shows("Type erase first", but_not="s3cret")
        await window.press("escape")
        box.run("unsend", had.id, "--erase", code=None)
        await window.shows("→ other  [erased]", but_not="too late")


@piloted
async def test_old_mail_that_a_search_found_is_erased_from_the_screen_too(box, demo):
    box.put([entry("old s3cret")] + [entry(f"hay {number}") for number in range(600)])
    inboxd.status()
    async with top() as window:
        await window.press("slash")
        await window.enter("old")
        await window.shows("old s3cret")
        await window.press("enter", "u")
        await window.enter("erase")
        await window.shows("Erased.", but_not="s3cret")


def test_an_observer_tells_once_of_mail_that_has_expired(box, demo):
    with inboxd.Observer() as observer:
        (sent,) = inboxd.send("worker@demo", "brief", sender="lead", expires="2s")
        (revoked,) = wait_for(lambda: (seen := observer.look(1)) and seen.revoked)
        assert (revoked.id, revoked.extra["revoked"]) == (sent.id, "expired")
        send("later")
        assert wait_for(lambda: observer.look(1)).revoked == []


@piloted
async def test_only_the_persons_own_mail_is_read_by_opening_it(box, demo):
    for text in ("first", "second", "third"):
        send(text, to="lead@demo", sender="worker")
    inboxd.send("lead@demo", "reminder", sender="lead", after="1h")
    send("not mine")
    async with top() as window:
        await window.shows("3 unread messages")
        await window.press("enter", "escape", "enter")
        await window.shows("│ second")
        await window.press("escape", "tab", "enter")
        await window.shows("│ not mine")
        await window.press("escape", "up", "enter")
        await window.shows("│ reminder")
    assert box.flags("lead") == [True, True, False, False]
    assert box.flags() == [False]


@piloted
async def test_mail_that_a_program_takes_under_the_persons_name_is_left_to_it(box, demo):
    box.start("watch", "lead@demo", "--mark-read", "--exec", "false")
    send(to="lead@demo", sender="worker")
    async with top() as window:
        await window.shows("retrying", but_not="NEW")
        await window.press("enter")
        await window.shows("│ hello")
    assert box.flags("lead") == [False]


@piloted
async def test_each_enter_opens_the_next_request_and_an_answered_one_is_read(box, demo):
    ask_permission("first")
    ask_permission("second", sender="other")
    async with top() as window:
        await window.press("enter", "a", "enter", "enter", "x", "enter")
        await window.shows("Conversation", but_not="ASKS")
    assert [each.state for each in inboxd.requests(all=True)] == ["approved", "rejected"]
    assert box.flags("lead") == [True, True]


@piloted
@pytest.mark.parametrize("opening", ["s", "slash", "s w tab enter", "u", "enter r", "enter u"])
@pytest.mark.parametrize("astray", ["tab", "shift+tab", "click"])
async def test_a_form_keeps_the_keys_until_escape_closes_it(demo, opening, astray):
    send()
    async with top() as window:
        await window.press(*opening.split())
        await (window.pilot.click(offset=(5, 2)) if astray == "click" else window.press(astray))
        await window.press(*"qq")
        await window.shows("qq")
        await window.press("escape", "escape")
        await window.shows("s send", but_not="qq")


@piloted
async def test_keys_work_after_a_form_whose_list_has_gone_meanwhile(demo):
    request = ask_permission()
    async with top() as window:
        await window.press("s")
        inboxd.ack(request), inboxd.reply(request, reject=True)
        await window.shows("rejected", but_not="ASKS")
        await window.press("escape", "enter")
        await window.shows("esc back")


@piloted
async def test_long_mail_is_kept_short_yet_is_found_and_opens_whole(demo):
    send("hay " * 1000 + "needle one")
    async with top() as window:
        await window.press("slash")
        await window.enter("needle")
        send("straw " * 1000 + "needle two")
        send("chaff " * 1000)
        await window.shows("hay", "straw", but_not="chaff")
        kept = [row.value for row in window.pilot.app.screen.query_one("#conversation").rows]
        assert [len(each.text) < 600 for each in kept] == [True, True]
        await window.press("enter", *["pagedown"] * 3)
        await window.shows("needle two")


def test_an_observer_cuts_every_long_text_and_lists_the_unread_mail_it_is_asked_for(box, demo):
    send("x" * 1000)
    request = ask_permission("ls" + " " * 1000 + "; rm -r ~")
    inboxd.ack(send("read already", to="lead@demo"))
    with inboxd.Observer(unread_of=["lead@demo"], longest=50) as observer:
        first = observer.look()
        send("y" * 1000)
        later = wait_for(lambda: (seen := observer.look(1)) and seen.events)
    assert [each.id for each in first.unread] == [request.id]
    for each in (*first.events, *first.unread, *first.requests, *later):
        assert len(repr(each)) < 900
    assert first.requests[0].payload["payload"]["toolInput"].endswith("[and more]")


@piloted
async def test_a_text_of_many_lines_is_shown_to_its_end(demo):
    send("\n".join(map(str, range(15_000))))
    async with top() as window:
        await window.press("enter")
        await window.shows("│ 20", but_not="too long")
        await window.press("end")
        await window.shows("│ 14999")


@piloted
async def test_a_request_that_is_too_long_to_show_cannot_be_approved(box, demo):
    ask_permission("x" * 100_001)
    async with top() as window:
        await window.press("enter", "a", "enter")
        await window.shows("too long for this window")
    assert box.entries() == []


@piloted
async def test_help_names_every_key(demo):
    async with top() as window:
        await window.press("question_mark")
        await window.shows(*(f"  {key} " for key in ("s", "u", "/", "i", "q", "a,", "r", "t,")))
        await window.press("question_mark")
        await window.shows("Conversation")


def test_a_burst_of_keys_in_a_real_terminal_loses_nothing(box, demo, tmux, terminal):
    ask_permission()
    terminal("--as", "lead")
    tmux("send-keys", "Enter", "a", "quit, do retry x", "BSpace", "it", "Enter",
         "s", "Escape", "s", "o", "Tab", "Enter", "Tab", "quit/sx", "Enter")  # fmt: skip
    (sent,) = wait_for(lambda: box.entries("other"))
    assert (sent["text"], sent["priority"]) == ("quit/sx", "urgent")
    assert inboxd.read("worker@demo")[0].payload["payload"]["message"] == "quit, do retry it"


def test_the_bell_and_the_title_say_when_the_person_is_needed(box, demo):
    def titles():
        return re.findall(r"\x1b\]2;(.*?)\a", shown())

    def rings():
        return re.sub(r"\x1b\].*?\a", "", shown()).count("\a")

    first = ask_permission()
    box.put([], "ev\x07\x1b]2;il")
    with box.terminal("top", "--as", "lead") as shown, inboxd.Reporter("test") as reporter:
        wait_for(lambda: titles() == ["inboxd: 1 open request"])
        reporter.describe("worker@demo", state="busy")
        inboxd.reply(first, approve=True)
        wait_for(lambda: titles()[-1] == "inboxd" and "busy" in shown())
        box.spawn(INBOXD, "ask", "worker@demo", "which it answers itself", "--as", "other")
        wait_for(lambda: "which it answers itself" in shown())
        assert rings() == 0
        reporter.describe("ev\x07\x1b]2;il@demo", reason="limit")
        wait_for(lambda: re.match(r"inboxd: ev\S*il blocked", titles()[-1]))
        assert rings() == 1
        ask_permission()
        wait_for(lambda: "1 open request" in titles()[-1])
        assert rings() == 2


def test_the_person_of_each_project_needs_no_name(box, tmux, terminal):
    box.env["PATH"] += f":{script(box, 'bin/opencode', 'echo 1.19.5').parent}"
    for team, person in (("shop", "ada"), ("web", "lovelace")):
        (box.home / team).mkdir()
        box.run("init", "--as", person, "--agent", "opencode", via=["env", "-C", team])
        inboxd.join_team(f"coder@{team}")
    send("for her", to="lovelace@web", sender="coder")
    shows = terminal(folder=str(box.home / "shop"))
    tmux("send-keys", "Enter", "r", "thanks", "Enter", "s", "coder", "Enter", "hi", "Enter")
    shows("ada → coder@shop  [task] hi", "lovelace → coder@web  thanks")
    assert box.flags("lovelace", "web") == [True]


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


@piloted
async def test_a_typed_message_is_a_task_and_one_that_is_stuck_needs_the_person(box, demo):
    async with top() as window:
        await window.press("s")
        await window.enter("worker")
        await window.enter("Add /orders")
        await window.shows("[task] Add /orders")
        async with inboxd.listen("worker@demo", name="w") as inbox:
            event = await anext(inbox)
            await window.shows("1 busy")
            assert re.search(r"worker +busy.*Add /orders", window.text)
            await inbox.reject(event, reason="no database")
        await window.shows(
            "STUCK lead → worker  Add /orders  failed:", "1 failed task", but_not="DEAD l"
        )
        await window.open_first_that_needs_a_person()
        await window.press("c")
        await window.shows("Closed", but_not="STUCK")
    assert waiting() == (0, 0)
    assert [each.state for each in inboxd.tasks(all=True)] == ["cancelled"]


@piloted
async def test_a_task_for_the_person_stays_until_answered_and_what_is_new_is_marked(box, demo):
    send("seen before")
    async with top() as window:
        await window.shows("seen before", but_not="▸")
        await window.press("q")
    await anyio.sleep(0.02)  # a file's time is as coarse as the kernel's tick
    inboxd.send("lead@demo", "Which table?", sender="worker", task=True)
    inboxd.read("lead@demo")
    async with top() as window:
        await window.shows("TASK worker → lead  Which table?", "1 from ▸ since")
        assert re.search(r"▸ [\d:]+ worker → lead", window.text)
        await window.open_first_that_needs_a_person()
        await window.press("r")
        await window.enter("orders")
        await window.shows("lead → worker  orders", but_not="TASK")
