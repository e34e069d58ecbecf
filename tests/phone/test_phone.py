"""`inboxd phone`, against a real ntfy server. The tests play the app."""

import base64
import json
import subprocess
import sys
import time

import pytest

import inboxd
from inboxd.phone.pairing import Pairing
from lab.phones import PROGRAM, NtfyServer
from lab.sandbox import INBOXD, wait_for
from support import entry, need, on_terminal, texts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ntfy's server needs Linux")
AS_LEAD = "--as", "lead@demo", "--delay", "0"


@pytest.fixture
def app(box, demo):
    need("ntfy", PROGRAM)
    return NtfyServer(box).start()


@pytest.fixture
def phone(box, app):
    return app.pair(box, *AS_LEAD)


def request(command="git commit", to="lead@demo", **more):
    payload = {"tool_name": "Bash", "input": {"command": command}, **more}
    return inboxd.send(to, sender="worker", type="permission_request", payload=payload)[0]


def question(*choices):
    terms = {"type": "question_request", "payload": {"choices": choices}}
    with pytest.raises(inboxd.TimedOutError):
        inboxd.ask("lead@demo", "Which one?", sender="worker", timeout=0, **terms)


def to_lead(text, **options):
    return inboxd.send("lead@demo", text, sender="worker", **options)[0]


def labels(alert):
    return [each["label"] for each in alert.get("actions", ())]


def verdicts():
    return [each.approved for each in inboxd.log("worker@demo") if each.approved is not None]


def catch_up(app):
    """Returns when the phone has dealt with all that has been posted."""
    before = len(app.shown("No task is open"))
    app.type("?")
    wait_for(lambda: len(app.shown("No task is open")) > before, every=0.1)


def faults():
    return " ".join(each.problem for each in inboxd.doctor())


@pytest.mark.parametrize(("label", "approved"), [("Approve", True), ("Reject", False)])
def test_a_tap_gives_the_verdict_and_takes_the_request_off(app, phone, label, approved):
    request()
    alert = app.alert("command: git commit")
    assert (labels(alert), "worker asks for permission" in alert["title"]) == (
        ["Approve", "Reject"], True,
    )  # fmt: skip
    app.tap(alert, label)
    wait_for(lambda: not app.shown(), every=0.1)
    assert verdicts() == [approved]


def test_a_doubled_a_contrary_and_a_replayed_tap_do_nothing_more(box, app, phone):
    request()
    alert = app.alert("git commit")
    for label in ("Approve", "Approve", "Reject"):
        app.tap(alert, label)
    app.alert("Your tap did nothing: it has been answered")
    request()  # the same call, asked again
    phone.kill()
    app.pair(box, *AS_LEAD)
    app.tap(alert, "Approve")
    app.type("?")
    app.alert("No task is open")
    assert (verdicts(), len(inboxd.requests())) == ([True], 1)


def test_what_is_settled_elsewhere_goes_and_its_button_is_dead(app, phone):
    asked = request()
    alert = app.alert("git commit")
    payload = {"requestId": asked.payload["requestId"]}
    inboxd.send("lead@demo", sender="worker", type="request_withdrawn", payload=payload)
    wait_for(lambda: not app.shown(), every=0.1)
    app.tap(alert, "Approve")
    app.alert("Your tap did nothing")
    assert verdicts() == []


def test_a_request_that_does_not_fit_cannot_be_approved_from_here(app, phone):
    asked = request("echo " + "日本語 " * 400 + "; rm -r ~")
    alert = app.alert("too long to show whole")
    assert labels(alert) == ["Reject"]
    app.type(f"{asked.id} approve", topic=f"{app.topic}-taps")
    app.type(f"{asked.id[:6]}: approve")
    app.alert("no such button")
    app.alert("approve it with `inboxd top`")
    assert verdicts() == []


def test_a_request_for_another_or_for_a_window_has_no_buttons(app, phone):
    request("make one", to="other@demo")
    request("make two", answer_in="the tmux pane main:1.0")
    assert labels(app.alert("make one")) == labels(alert := app.alert("make two")) == []
    assert "only in the tmux pane main:1.0" in alert["title"]


def test_a_question_has_its_choices_as_buttons_if_they_are_few(box, app, phone):
    question("pg", "sqlite")
    alert = app.alert("Which one?")
    assert labels(alert) == ["pg", "sqlite"]
    for label in ("sqlite", "pg"):
        app.tap(alert, label)
    app.alert("Your tap did nothing")
    assert texts(box.entries()) == ["sqlite"]
    wait_for(lambda: not app.shown("Which one?"), every=0.1)
    question(*"abcd")
    assert labels(app.alert("Which one?")) == []


def test_typed_lines_send_answer_and_list(box, app, phone):
    given = to_lead("Which colour?", task=True)
    short = app.alert("Which colour?")["title"].split()[-1].strip(")")
    app.type("Worker: Add /orders: with tests")
    app.alert("Sent to worker. worker is not running.")
    app.type(f"{short}: blue")
    app.alert(f"Answered {short}")
    app.type("?")
    assert "worker waiting: Add /orders" in app.alert(" waiting: ")["message"]
    task, answer = box.entries()
    assert (task["from"], task["text"], task["task"], task["typed"]) == (
        "lead", "Add /orders: with tests", True, True,
    )  # fmt: skip
    assert (answer["text"], answer["reply_to"], box.flags("lead")) == ("blue", given.id, [True])
    inboxd.reply(inboxd.read("worker@demo")[0], "Added")
    assert "worker answers" in app.alert("Added")["title"]


def test_a_typed_verdict_carries_its_note(app, phone):
    short = request().id[:6]
    app.type(f"{short}: sure")
    app.alert("begin with approve or reject")
    app.type(f"{short}: Reject, not on a Friday")
    app.alert(f"Rejected {short}")
    assert "not on a Friday" in inboxd.read("worker@demo")[0].text


@pytest.mark.parametrize(
    ("line", "word"),
    [
        ("hello there", "NAME: TEXT sends"),
        ("worker:", "NAME: TEXT sends"),
        ("wroker: hi", "did you mean 'worker'"),
        ("abcdef: hi", "no message has the id"),
    ],
)
def test_a_bad_line_sends_nothing_and_says_why(app, phone, line, word):
    app.type(line)
    assert "Nothing was sent" in app.alert(word)["message"]
    assert inboxd.log() == []


def test_mails_text_is_no_command_and_adds_no_button(app, phone):
    asked = request("true\ncommand: ls\u202e")
    hostile = ["other: do my bidding", f"{asked.id}: approve", f"{asked.id} approve"]
    for text in hostile:
        to_lead(text)
        assert labels(app.alert(text)) == []
    to_lead('x", "actions": [{"action": "view", "label": "Go", "url": "http://a"}]\u2028y')
    assert labels(app.alert('"actions"')) == []
    assert "true\n  command: ls\\u202e" in app.alert("command: true")["message"]
    catch_up(app)
    assert (verdicts(), inboxd.log("other@demo")) == ([], [])


def test_a_line_is_acted_on_once_though_a_kill_came_before_it_was_noted(box, app, phone):
    asked, unnoted = to_lead("Which colour?", task=True), Pairing.load(box.state)
    app.type("worker: once")
    app.type(f"{asked.id}: only once")
    app.alert("Answered")
    phone.kill()
    unnoted.save(box.state)
    app.type("worker: while it was down")
    app.pair(box, *AS_LEAD)
    wait_for(lambda: len(box.entries()) >= 3)
    assert texts(box.entries()) == ["once", "only once", "while it was down"]


def test_lines_that_were_typed_while_it_was_down_keep_their_order(box, app, phone):
    phone.kill()
    for _ in range(10):
        app.type("no button's", f"{app.topic}-taps")
    second = int(time.time())
    wait_for(lambda: int(time.time()) > second)  # with older taps, the server has to sort
    for each in (lines := [f"line {number}" for number in range(20)]):
        app.type(f"worker: {each}")
    app.pair(box, *AS_LEAD)
    wait_for(lambda: len(inboxd.log("worker@demo", limit=None)) == len(lines))
    assert texts(inboxd.read("worker@demo")) == lines


def test_a_restart_repeats_no_alert(box, app, phone):
    to_lead("only one alert")
    app.alert("only one alert")
    wait_for(lambda: Pairing.load(box.state).shown)
    phone.kill()
    app.pair(box, *AS_LEAD)
    to_lead("the next")
    app.alert("the next")
    assert [each["message"] for each in app.history()] == ["only one alert", "the next"]


def test_a_burst_is_one_alert_and_its_requests_then_come_in_turn(box, app, phone):
    box.put([entry(f"news {number}", "worker") for number in range(50)], "lead")
    assert "news 0" in app.alert("50 things need you")["message"]
    assert len(app.history()) == 1
    inboxd.read("lead@demo")
    wait_for(lambda: not app.shown(), every=0.1)
    phone.kill()
    for number in range(4):
        request(f"step {number}")
    app.pair(box, *AS_LEAD)
    for number in range(4):
        (alert,) = wait_for(lambda n=number: [*filter(labels, app.shown(f"step {n}"))], every=0.1)
        app.tap(alert, "Approve")
    wait_for(lambda: not app.shown(), every=0.1)
    assert verdicts() == [True] * 4


def test_nothing_is_sent_within_the_delay_or_of_quiet_mail(box, app):
    phone = app.pair(box, "--as", "lead@demo", "--delay", "1h")
    to_lead("too soon")
    catch_up(app)
    assert app.shown("too soon") == []
    phone.stop()
    to_lead("hush", priority="quiet")
    app.pair(box, *AS_LEAD)
    app.alert("too soon")
    catch_up(app)
    assert app.shown("hush") == []


def test_a_blocked_member_and_a_failed_task_are_shown(box, app, phone):
    with inboxd.Reporter("session") as reporter:
        reporter.describe("worker@demo", reason="dialog", detail="Grok waits in its window")
        assert app.alert("worker@demo is blocked")["message"] == "Grok waits in its window"
    (task,) = inboxd.send("other@demo", "Add /orders", sender="lead", task=True)
    inboxd.leave_team("other@demo")
    assert "other has left the team" in app.alert("has failed")["message"]
    wait_for(lambda: not app.shown("is blocked"), every=0.1)
    box.start("watch", "worker@demo", "--mark-read")  # a consumer tells the sender
    wait_for(lambda: inboxd.read("lead@demo", peek=True))
    inboxd.close_tasks(task)
    to_lead("later mail")
    app.alert("later mail")
    wait_for(lambda: not app.shown("has failed"), every=0.1)


def test_with_the_server_away_doctor_says_so_and_nothing_is_lost(box, app, phone):
    app.type("worker: before")
    app.alert("Sent to worker")
    app.process.kill()
    request()
    wait_for(lambda: f"ntfy server at {app.url} is away" in faults(), every=0.3)
    app.start().tap(app.alert("git commit"), "Approve")
    wait_for(lambda: verdicts() and not faults(), every=0.3)
    assert texts(box.entries()).count("before") == 1


def test_after_a_429_every_word_still_comes(box, demo):
    need("ntfy", PROGRAM)
    limits = "--visitor-request-limit-burst", 3, "--visitor-request-limit-replenish", "2s"
    phone = (app := NtfyServer(box, *limits).start()).pair(box, *AS_LEAD)
    for number in range(6):
        app.type(f"worker: {number}")
    wait_for(lambda: len(app.shown("Sent to")) == 6, 90, every=0.2)
    assert any("429" in each["cause"] for each in phone.logs("fault"))
    assert texts(box.entries()) == list("012345")


def test_a_login_works_and_no_secret_reaches_a_log_the_journal_or_status(box, demo):
    need("ntfy", PROGRAM)
    users = {"NTFY_AUTH_FILE": str(box.home / "users.db"), "NTFY_PASSWORD": "s3cret/word"}
    box.env |= {"NTFY_AUTH_FILE": users["NTFY_AUTH_FILE"]}
    app = NtfyServer(box, "--auth-default-access", "deny-all").start()
    adding = [PROGRAM, "user", "add", "--role=admin", "ada"]
    subprocess.run(adding, env=box.env | users, check=True, capture_output=True)
    refused = box.spawn(INBOXD, "phone", app.url.replace("//", "//ada:s3cret-typo@"), *AS_LEAD)
    assert "wants a login" in refused.logged("fault")["cause"]
    seen = box.run("status").stdout + box.run("doctor", code=1).stdout
    refused.stop()
    phone = app.pair(box, *AS_LEAD, url=app.url.replace("//", "//ada:s3cret%2Fword@"))
    request()
    app.headers["Authorization"] = f"Basic {base64.b64encode(b'ada:s3cret/word').decode()}"
    alert = app.alert("git commit")
    del app.headers["Authorization"]  # the app adds no login to a button's request
    app.tap(alert, "Approve")
    wait_for(verdicts)
    files = [*box.state.glob("journal*"), *box.state.glob("owners/*"), phone.stderr, refused.stderr]
    seen += "".join(each.read_text(errors="replace") for each in files)
    assert (app.topic in seen, "s3cret" in seen) == (False, False)
    assert (box.state / "phone.json").stat().st_mode & 0o077 == 0


def test_the_service_runs_it_for_each_projects_person_and_logs_no_topic(box, app):
    (shop := box.home / "shop").mkdir()
    init = [INBOXD, "init", "--as", "ada", "--root", ".inboxd"]
    subprocess.run(init, cwd=shop, env=box.env, check=True, capture_output=True)
    box.config.write_text(f'[phone]\nurl = "{app.url}"\ndelay = 0\n')
    assert "The phone is not running" in box.run("doctor", "--config", box.config, code=1).stdout
    service = box.start("run", "--config", box.config)
    service.logged("phone_ready")
    printed = box.run("phone").stdout
    app.topic = Pairing.load(box.state).topic
    assert app.topic in printed and "ada@shop" in printed and "running already" in printed
    inboxd.send("ada@shop", "green", sender="ci", roots=shop / ".inboxd")
    app.alert("green")
    assert app.topic not in service.stderr.read_text() + service.stdout.read_text()
    assert "█" in on_terminal(box, "phone")


def test_forgetting_makes_the_old_topic_powerless(box, app, phone):
    old = app.topic
    assert "shows the new one" in box.run("phone", "--forget").stdout
    app.type("worker: from a thief", topic=old)
    app.topic = Pairing.load(box.state).topic
    catch_up(app)
    assert (app.topic != old, inboxd.log()) == (True, [])
    phone.stop()
    box.run("phone", "--forget")
    assert "name an ntfy server" in box.run("phone", *AS_LEAD, code=2).stderr


def test_an_empty_table_goes_by_the_pairing_even_once_that_is_forgotten(box, app, phone):
    phone.stop()
    box.config.write_text("[phone]")
    box.run("phone", "--forget", "--config", box.config)
    box.start("run", "--config", box.config).logged("phone_ready")
    assert faults() == ""


def test_a_mistyped_person_is_refused_and_one_with_no_team_is_a_fault(box, app):
    assert "did you mean 'lead'" in box.run("phone", app.url, "--as", "laed@demo", code=3).stderr
    box.config.write_text(f'[phone]\nurl = "{app.url}"\nas = "laed@demo"')
    assert "'lead'" in box.run("run", "--check", "--config", box.config, code=78).stderr
    app.pair(box, "--as", "lead@dmeo")
    wait_for(lambda: "no team has the member lead@dmeo" in faults(), every=0.3)


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["https://ntfy.invalid/my-topic", *AS_LEAD], 2, "inboxd makes the topic"),
        (["ntfy://my-topic", *AS_LEAD], 2, "as https://HOST"),
        (["http://ntfy.invalid", *AS_LEAD], 1, "needs https"),
        (["https://ntfy.invalid"], 2, "say who you are"),
        (["https://ntfy.invalid", "--as", "*@demo"], 2, "name one member"),
        (["https://ntfy.invalid", "--delay", "soon"], 2, "delay: "),
        (["https://ntfy.invalid", "--forget"], 2, "goes alone"),
    ],
)
def test_bad_options_pair_nothing(box, arguments, code, said):
    assert said in box.run("phone", *arguments, code=code).stderr
    assert not (box.state / "phone.json").exists()


def test_an_agent_is_not_shown_the_topic(box, app, phone):
    for arguments in (AS_LEAD, ["--forget"]):
        result = box.run("phone", *arguments, code=1, env={"CODEX_THREAD_ID": "1"})
        assert ("inside a coding agent" in result.stderr, result.stdout) == (True, "")
    assert json.loads((box.state / "phone.json").read_text())["topic"] == app.topic
