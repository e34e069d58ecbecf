"""Measures inboxd beside its baselines, and prints a table. Needs Linux; takes some 30 minutes."""

import argparse
import os
import platform
import sys

from lab.bench import (
    bridging,
    headless,
    latency,
    projects,
    scale,
    sending,
    steering,
    tokens,
    volume,
)

PARTS = {
    part.__name__: part
    for part in (
        latency.flowing, latency.quiet, latency.large, latency.endings, volume.backlog,
        volume.locks, volume.idle, sending.send, sending.peers, volume.endurance,
        scale.queues, scale.crowd, scale.asks, scale.members, scale.history, steering.urgent,
        steering.later, projects.projects, projects.starts, headless.agent, bridging.bridge,
        tokens.tokens,
    )
}  # fmt: skip


def main() -> int:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(PARTS))
    chosen = parser.parse_args().parts or list(PARTS)
    if unknown := set(chosen) - PARTS.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    print("| what | inboxd | baseline | result (target) | met |\n|---|---|---|---|---|")
    missed = False
    for name in chosen:
        for row in PARTS[name]():
            verdict = {True: "yes", False: "NO", None: ""}[row.met]
            print(f"| {' | '.join(row[:4])} | {verdict} |", flush=True)
            missed |= row.met is False
    return int(missed)


sys.exit(main())
