"""The bridge's soak trial: mail both ways between two homes, while all between them fails."""

import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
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
    size = 600_000 if number % 97 == 5 else 300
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


def _trial(count: int, rounds: int, seed: int) -> Counter[str]:
    chance, result, each_way = random.Random(seed), Counter[str](), count // 2
    with scratch() as box, _last_words_on_failure(box):
        (allowed := box.home / "allowed").touch()
        there, servers = far_network(box), cluster(box, "0.0.0.0")
        near, far = Machine(box, "near"), Machine(box, "far")

        def bridge(machine: Machine, wait: bool) -> Process:
            address = "10.99.0.1" if machine is far else "127.0.0.1"
            urls = ",".join(f"nats://{address}:{server.port}" for server in servers)
            via = there if machine is far else []
            return machine.bridge(urls, f"{machine.name}@demo", "--replicas", 3, via=via, wait=wait)

        for machine in (near, far):
            inboxd.create_team("demo", "near", ["far"], **machine.where)
        bridges = {machine: bridge(machine, wait=True) for machine in (near, far)}
        readers = [each.python(_READER, each.inbox(each.name)) for each in (near, far)]
        senders = [
            a.python(_SENDER, a.name, b.name, each_way) for a, b in ((near, far), (far, near))
        ]
        failures = [near, far, near, far, near, far, "leader", "partition"] * rounds
        for number, failure in enumerate(failures, 1):
            before, limit = allowed.stat().st_size, each_way * number // len(failures)
            allowed.write_text("x" * limit)
            soon = before + chance.randint(1, max(1, (limit - before) // 2))
            wait_for(
                lambda n=soon: all(len(whole_lines(r.stdout)) >= n for r in readers), 120, 0.002
            )
            time.sleep(chance.uniform(0, 0.03))
            if isinstance(failure, Machine):
                bridges[failure].kill()
                bridges[failure] = bridge(failure, wait=False)
                result["kills"] += 1
            elif failure == "leader":
                (leader := wait_for(lambda: _leader(servers))).process.kill()
                wait_for(lambda: _leader(servers), 60, 0.2)
                leader.start()
                result["leader kills"] += 1
            else:
                losses = len(bridges[far].logs("fault"))
                subprocess.run(["ip", "link", "set", "near", "down"], check=True)
                bridges[far].logged("fault", losses + 1)
                time.sleep(chance.uniform(0, 15) if rounds > 1 else 0)
                subprocess.run(["ip", "link", "set", "near", "up"], check=True)
                result["partitions"] += 1
        wait_for(lambda: all(sender.popen.poll() == 0 for sender in senders), 120)
        wait_for(lambda: all(near.flags("far") + far.flags("near")), 120, 0.2)
        # A fresh start brings whatever the stream still has, so no repeat can come after "end".
        for source, target in ((near, far), (far, near)):
            bridges[target].kill()
            bridge(target, wait=False)
            inboxd.send(f"{target.name}@demo", "end", sender=source.name, **source.where)
        wait_for(lambda: all("end" in whole_lines(reader.stdout) for reader in readers), 120)
        for reader in readers:
            got = [int(line) for line in whole_lines(reader.stdout) if line != "end"]
            result["sent"] += each_way
            result["lost"] += each_way - len(set(got))
            result["delivered twice"] += len(got) - len(set(got))
            result["out of order"] += got != sorted(got)
    return result


if __name__ == "__main__":
    isolate()
    print(json.dumps(_trial(*map(int, sys.argv[1:]))))
