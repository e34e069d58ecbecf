"""`inboxd run --metrics`, scraped over loopback."""

import http.client
import json
import signal
import socket
import sqlite3
import subprocess
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

import inboxd
from lab.machines import free_ports
from lab.sandbox import wait_for
from project.test_docs import BLOCKS
from support import entry, hook_table, need, send


def get(port, path="/metrics", host="127.0.0.1"):
    with closing(http.client.HTTPConnection(host, port, timeout=30)) as connection:
        connection.request("GET", path)
        answer = connection.getresponse()
        return answer.status, answer.read().decode()


def scrape(port):
    families = text_string_to_metric_families(get(port)[1])
    samples = (sample for family in families for sample in family.samples)
    return {(s.name, *dict(sorted(s.labels.items())).values()): s.value for s in samples}


@pytest.fixture
def port():
    return free_ports(1)[0]


def test_the_figures_follow_the_mail_and_hold_none_of_its_text(box, demo, port):
    command = ["sh", "-c", "! grep -q bad"]
    box.config.write_text(hook_table("w", command=command, mark_read=True, attempts=2, backoff=0))
    box.put([entry("secret good", age=100), entry("secret bad", age=500)])
    box.put([entry()], 'odd"\udcff', "passing")
    box.start("run", "--config", box.config, "--metrics", port).logged("delivery_dead")
    wait_for(lambda: scrape(port)["inboxd_unread_messages", "worker", "demo"] == 1)
    found = scrape(port)
    outcomes = ("delivered", "failed", "dead")
    assert [found["inboxd_deliveries_total", each, "w"] for each in outcomes] == [1, 1, 1]
    assert found["inboxd_handler_duration_seconds_count", "w"] == 3
    assert 100 <= found["inboxd_delivery_delay_seconds_sum", "w"] < 500
    assert found["inboxd_oldest_unread_seconds",] >= 500
    assert (found["inboxd_dead_deliveries",], found["inboxd_faults",]) == (1, 0)
    assert found["inboxd_unread_messages", "lead", "demo"] == 0
    assert "secret" not in get(port)[1] and "passing" in get(port)[1]
    need("promtool")
    subprocess.run(["promtool", "check", "metrics"], input=get(port)[1].encode(), check=True)
    inboxd.delete_team("passing", force=True)
    box.put(b"[ damaged", "other", age=60)
    wait_for(lambda: "passing" not in get(port)[1] and scrape(port)["inboxd_faults",] == 1)


def test_a_scrape_needs_no_write_lock_and_only_loopback_is_served(box, demo, port):
    send()
    box.start("run", "--metrics", port)
    with closing(sqlite3.connect(box.state / "journal.sqlite3", timeout=30)) as db:
        db.execute("BEGIN IMMEDIATE")
        assert scrape(port)["inboxd_unread_messages", "worker", "demo"] == 1
    wait_for(lambda: get(port, "/healthz") == (200, "OK\n"))
    assert get(port, "/other")[0] == 404
    with pytest.raises(OSError):
        socket.create_connection(("127.0.0.2", port), timeout=2)


def test_a_stalled_engine_is_not_healthy(box, demo, port):
    source = """
import os, time
from inboxd.__main__ import main
from inboxd.engine.core import Core
work = Core._work
Core._work = lambda core: time.sleep(600) if os.path.exists("stall") else work(core)
main()
"""
    box.env |= {"NOTIFY_SOCKET": str(box.home / "none"), "WATCHDOG_USEC": "4000000"}
    box.python(source, "run", "--metrics", port).logged("ready")
    wait_for(lambda: get(port, "/healthz")[0] == 200)
    (box.home / "stall").touch()
    wait_for(lambda: get(port, "/healthz")[0] == 503, every=0.2)


def test_a_port_that_is_taken_is_a_config_error_at_a_start_and_at_a_reload(box, demo, port):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = taken.getsockname()[1]
        assert "already in use" in box.run("run", "--metrics", busy, code=78).stderr
        box.config.write_text(f"metrics = {port}")
        service = box.start("run", "--config", box.config)
        box.config.write_text(f'metrics = "127.0.0.1:{busy}"')
        service.send_signal(signal.SIGHUP)
        assert "already in use" in service.logged("reload_failed")["cause"]
        assert get(port)[0] == 200
    box.config.write_text("")
    service.send_signal(signal.SIGHUP)
    service.logged("reloaded")
    with pytest.raises(ConnectionError):
        get(port)


@pytest.mark.parametrize("bad", ["0", "70000", "host", "http://host:80", ""])
def test_a_bad_address_is_named(box, bad):
    assert "is not a port" in box.run("run", "--check", "--metrics", bad, code=2).stderr


def test_the_example_alerts_fire_when_they_should(box):
    need("promtool")
    (box.home / "alerts.yml").write_text(BLOCKS["alerts.yml"])
    cases = {
        "InboxdDeadDeliveries": ("inboxd_dead_deliveries", 1),
        "InboxdMailIsWaiting": ("inboxd_oldest_unread_seconds", 4000),
        "InboxdFault": ("inboxd_faults", 1),
    }
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": series, "values": f"0x10 {value}x20"}],
            "promql_expr_test": [
                {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": when}
                | {"exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1}] * fires}
                for when, fires in (("9m", False), ("29m", True))
            ],
        }
        for name, (series, value) in cases.items()
    ]
    (box.home / "test.yml").write_text(json.dumps({"rule_files": ["alerts.yml"], "tests": tests}))
    subprocess.run(["promtool", "check", "rules", "alerts.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", "test.yml"], check=True)
