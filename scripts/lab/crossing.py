"""The bridge's soak trial: mail both ways between two homes, while all between them fails."""

import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import inboxd
from lab.machines import Machine, Server, cluster, far_network
from lab.sandbox import Process, Sandbox, isolate, scratch, wait_for, whole_lines

# It sends as many as the file `allowed` says, so that some mail meets every failure.
_SENDER = """
import inboxd, os, sys, time
me, to, count = sys.argv[1:]
for number in range(int(count)):
    while number >= os.path.getsize("../allowed"):
        time.sleep(0.02)
    size = 600_000 if number % 97 == 5 or os.path.exists(f"../long-{number}") else 300
    inboxd.send(f"{to}@demo", f"{number} " + "x" * size, sender=me)
    time.sleep(0.01)
"""
# Like Claude Code, it takes its mail out of the file, so a repeat could not be told from that.
_READER = """
import json, os, sys, time
from inboxd.mailbox.lock import locked
path = sys.argv[1]
while True:
    time.sleep(0.02)
    if os.path.getsize(path) > 2:
        with locked(path):
            entries = json.load(open(path))
            with open("emptied", "w") as file:
                file.write("[]")
            os.rename("emptied", path)
        for entry in entries:
            print(entry["text"].split()[0])
"""


def in_namespaces(count: int, rounds: int, seed: int) -> dict[str, int]:
    argv = [sys.executable, "-m", "lab.crossing", str(count), str(rounds), str(seed)]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    return dict(
        json.loads(subprocess.run(argv, env=env, stdout=subprocess.PIPE, check=True).stdout)
    )


def _leader(servers: list[Server]) -> Server | None:
    leads = (s for s in servers if s.report().get("cluster", {}).get("leader") == s.name)
    return next(leads, None)


@contextmanager
def _last_words_on_failure(box: Sandbox) -> Iterator[None]:
    try:
        yield
    except AssertionError:
        for each in box.processes:
            said = [line for line in whole_lines(each.stderr) if '"delivered"' not in line]
            last = *whole_lines(each.stdout)[-3:], *said[-12:]
            print(
                f"{str(each.popen.args)[-100:]}: {each.popen.poll()}",
                *last,
                sep="\n  ",
                file=sys.stderr,
            )
        raise


def _throttle(there: Sequence[str], how: str) -> None:
    for via, end in (([], "near"), (there, "far")):
        subprocess.run([*via, "tc", "qdisc", *how.format(end).split()], check=True)


class _Trial:
    """`near` and `far` each send to the other. `far` lives in one of two homes behind a cable."""

    def __init__(self, box: Sandbox, each_way: int, seed: int, is_long: bool) -> None:
        self.result, self._chance, self._is_long = Counter[str](), random.Random(seed), is_long
        self._each_way, self._allowed = each_way, box.home / "allowed"
        self._allowed.touch()
        self._limit = 0  # how many each will have sent by the end of the present failure
        self._there, self._servers = far_network(box), cluster(box, "0.0.0.0")
        self._near, self._far, self._spare = (Machine(box, n) for n in ("near", "far", "spare"))
        self._hosts = {each: each.name for each in (self._near, self._far, self._spare)}
        self._bridges: dict[Machine, Process] = {}
        for machine in self._hosts:
            inboxd.create_team("demo", "near", ["far"], **machine.where)
        for machine, member in ((self._near, "near@demo"), (self._far, "far@demo")):
            self._start(machine, member).logged("bridge_ready")
        pairs = (self._near, self._far), (self._far, self._near)
        self._readers = [each.python(_READER, each.inbox(each.name)) for each, _ in pairs]
        self._senders = [a.python(_SENDER, a.name, b.name, each_way) for a, b in pairs]

    def _start(self, machine: Machine, *arguments: str) -> Process:
        """Kill its bridge, if it has one, and start another."""
        if machine in self._bridges:
            self._bridges[machine].kill()
        address, via = ("127.0.0.1", []) if machine is self._near else ("10.99.0.1", self._there)
        urls = ",".join(f"nats://{address}:{server.port}" for server in self._servers)
        flags = "--replicas", 3, "--host", self._hosts[machine], "--trusted-network"
        members = arguments or [f"{machine.name}@demo"]
        self._bridges[machine] = machine.bridge(urls, *members, *flags, via=via, wait=False)
        return self._bridges[machine]

    def _let_send(self, limit: int) -> None:
        self._allowed.write_text("x" * limit)

    def _has_come(self, count: int, seconds: float = 180) -> None:
        wait_for(
            lambda: all(len(whole_lines(r.stdout)) >= count for r in self._readers), seconds, 0.002
        )

    def run(self, rounds: int) -> None:
        near, far = partial(self._kill, self._near), partial(self._kill, self._far)
        quick = [near, far, near, far, near, far, self._kill_leader, self._partition, self._rename]
        slow = [self._bridge_another_team, self._move_and_return, self._wipe, self._slow_down]
        failures = (quick + slow * self._is_long) * rounds
        for number, failure in enumerate(failures, 1):
            before, limit = self._allowed.stat().st_size, self._each_way * number // len(failures)
            if failure in slow:  # these let the mail go when they are ready for it
                self._has_come(before)
            else:
                self._let_send(limit)
                self._has_come(before + self._chance.randint(1, max(1, (limit - before) // 2)))
                time.sleep(self._chance.uniform(0, 0.03))
            self._limit = limit
            failure()
        self._finish()

    def _kill(self, machine: Machine) -> None:
        self._start(machine)
        self.result["kills"] += 1

    def _kill_leader(self) -> None:
        (leader := wait_for(lambda: _leader(self._servers))).process.kill()
        wait_for(lambda: _leader(self._servers), 60, 0.2)
        leader.start()
        self.result["leader kills"] += 1

    def _partition(self) -> None:
        bridge = self._bridges[self._far]
        losses = len(bridge.logs("fault"))
        subprocess.run(["ip", "link", "set", "near", "down"], check=True)
        wait_for(lambda: len(bridge.logs("fault")) > losses, 120)
        time.sleep(self._chance.uniform(0, 15) if self._is_long else 0)
        subprocess.run(["ip", "link", "set", "near", "up"], check=True)
        self.result["partitions"] += 1

    def _rename(self) -> None:
        machine = self._chance.choice([self._near, self._far])
        self._hosts[machine] += "x"
        self._start(machine)
        self.result["renames"] += 1

    def _queue_for_far(self) -> None:
        """Stop its bridge, and wait until the next of its mail is on the server."""
        self._bridges[self._far].kill()
        self._let_send(self._limit)
        wait_for(lambda: len(self._near.flags("far")) == self._limit, 120, 0.05)
        wait_for(lambda: all(self._near.flags("far")), 120, 0.05)

    def _bridge_another_team(self) -> None:
        self._queue_for_far()
        self._start(self._far, "far@shop").logged("set_aside")
        self._start(self._far)
        self.result["renames"] += 1

    def _move_and_return(self) -> None:
        """The member moves while its machine is dead, reads nothing there, and moves back."""
        wait_for(lambda: not any(self._near.state.glob("in-transit/*")), 120)
        self._queue_for_far()
        self._start(self._spare, "far@demo", "--force")
        last = f"{self._limit - 1} "
        wait_for(
            lambda: any(e["text"].startswith(last) for e in self._spare.entries("far")), 120, 0.1
        )
        self._start(self._far, "far@demo", "--force")
        self._has_come(self._limit)
        wait_for(lambda: all(self._spare.flags("far")), 120, 0.1)
        # It gives up its claim, or it would get the member whenever `far` bridges another team.
        (bridge := self._start(self._spare, "spare@shop")).logged("bridge_ready")
        bridge.stop()
        self.result["moves"] += 2

    def _wipe(self) -> None:
        self._queue_for_far()
        for server in self._servers:
            server.wipe()
        for server in self._servers:
            server.start()
        self._start(self._far)
        self._has_come(self._limit)
        self.result["wipes"] += 1

    def _slow_down(self) -> None:
        rate = self._chance.choice([300, 1000])
        _throttle(self._there, f"add dev {{}} root tbf rate {rate}kbit burst 16kb latency 1s")
        (self._allowed.parent / f"long-{self._limit - 2}").touch()
        self._let_send(self._limit)
        self._has_come(self._limit, 400)
        _throttle(self._there, "del dev {} root")
        self.result["throttles"] += 1

    def _finish(self) -> None:
        near, far, result = self._near, self._far, self.result
        wait_for(lambda: all(sender.popen.poll() == 0 for sender in self._senders), 120)
        wait_for(lambda: all(near.flags("far") + far.flags("near")), 120, 0.2)
        # A fresh start brings whatever the stream still has, so no repeat can come after "end".
        for source, target in ((near, far), (far, near)):
            self._start(target)
            inboxd.send(f"{target.name}@demo", "end", sender=source.name, **source.where)
        wait_for(lambda: all("end" in whole_lines(each.stdout) for each in self._readers), 120)
        for reader in self._readers:
            got = [int(line) for line in whole_lines(reader.stdout) if line != "end"]
            result["sent"] += self._each_way
            result["lost"] += self._each_way - len(set(got))
            result["delivered twice"] += len(got) - len(set(got))
            result["out of order"] += got != sorted(got)


def _trial(count: int, rounds: int, seed: int) -> Counter[str]:
    with scratch() as box, _last_words_on_failure(box):
        (trial := _Trial(box, count // 2, seed, is_long=rounds > 1)).run(rounds)
        return trial.result


if __name__ == "__main__":
    isolate()
    print(json.dumps(_trial(*map(int, sys.argv[1:]))))
