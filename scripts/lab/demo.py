"""A leader and two workers exchange mail through the real daemon."""

import argparse
import json
import subprocess

import inboxd
from lab.lively import lively_team
from lab.sandbox import INBOXD, Process, Sandbox, scratch, wait_for

_CONFIG = """
[[hook]]
name = "worker-1"
inboxes = ["worker-1@demo"]
command = ["sh", "-c", 'inboxd reply "$INBOXD_ID" "On it (attempt $INBOXD_ATTEMPT)"']
mark_read = true

[[hook]]
name = "worker-2"  # fails once, to show a retry
inboxes = ["worker-2@demo"]
command = ["sh", "-c", '[ "$INBOXD_ATTEMPT" = 2 ] && inboxd reply "$INBOXD_ID" "Done, second try"']
mark_read = true
backoff = 0.3
"""


def set_up(box: Sandbox) -> Process:
    inboxd.create_team("demo", "lead", ["worker-1", "worker-2"])
    box.config.write_text(_CONFIG)
    return box.start("run", "--config", box.config)


def play(box: Sandbox) -> None:
    inboxd.ask("worker-1@demo", "Fix the login module", sender="lead")
    inboxd.ask("worker-2@demo", "Add an index on users.email", sender="lead")
    payload = {"toolName": "bash", "toolInput": "npm test", "reason": "check the change"}
    request = {"protocol": "permission_request", "requestId": "req-1", "payload": payload}
    inboxd.send("lead@demo", json.dumps(request), sender="worker-1")
    wait_for(lambda: all(box.flags("worker-1") + box.flags("worker-2")))


def main() -> None:
    parser = argparse.ArgumentParser("scripts/demo", description=__doc__)
    parser.add_argument("--top", action="store_true", help="Show a lively team in the dashboard.")
    if parser.parse_args().top:
        with scratch() as box, lively_team(box):
            subprocess.run([INBOXD, "top", "--as", "lead"], check=False)
        return
    with scratch() as box:
        daemon = set_up(box)
        play(box)
        retried = daemon.logged("delivery_failed")["id"]
        for command in (["log"], ["why", retried], ["status"]):
            print(f"\n$ inboxd {' '.join(command)}", flush=True)
            subprocess.run([INBOXD, *command], check=True)
        daemon.stop()


if __name__ == "__main__":
    main()
