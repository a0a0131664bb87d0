"""What supervisors and operators see: notifications, reloads, logs, doctor and the live view."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest
from support.daemons import SECRET, free_port, kvd, until
from support.disks import FaultyDisk
from support.ranks import ENTRY, prompt

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["path", "abstract"])
def test_systemd_hears_of_each_state_and_nothing_from_a_frozen_daemon(daemons, kind):
    name = str(daemons.directory / "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(name if kind == "path" else f"\0{name}")
        variables = {
            "NOTIFY_SOCKET": name if kind == "path" else f"@{name}",
            "WATCHDOG_USEC": "2000000",
        }
        daemon = daemons.start(variables=variables)

        def next_state():
            return next(
                text for text in iter(lambda: systemd.recv(99).decode(), "") if text != "WATCHDOG=1"
            )

        assert (next_state(), systemd.recv(99)) == ("READY=1", b"WATCHDOG=1")
        with daemon.frozen(), pytest.raises(TimeoutError):
            systemd.settimeout(1)
            for _ in range(5):
                systemd.recv(99)
        systemd.settimeout(30)
        daemon.reload()
        assert next_state().startswith("RELOADING=1\nMONOTONIC_USEC=")
        assert next_state() == "READY=1"
        assert (daemon.stop(), next_state()) == (0, "STOPPING=1")


def test_reload_takes_peers_and_log_level_and_a_bad_file_changes_nothing(daemons, rank):
    a, config = daemons.member(), daemons.directory / "kvd.toml"
    config.touch()
    b = daemons.member(flags=[f"--config={config}", "--grace-time=1s"])
    rank(a).store(prompt("a", 3))
    config.write_text(f'peer = "127.0.0.1:{a.port}"\nlog_level = "debug"\npin_timeout = "9s"')
    b.reload()
    until(lambda: b.peer_states() == ["up"])
    reader = rank(b)
    assert reader.fetch(prompt("a", 3)) == 3
    reader.cache.store([b"x"], [1 << 20]).exception()
    assert "DEBUG refused" in b.log.read_text()
    assert "pin_timeout can change only with a restart" in b.log.read_text()
    config.write_text("pear = []")
    b.reload()
    assert "nothing has changed" in b.log.read_text() and "did you mean peer?" in b.log.read_text()
    config.write_text("")
    b.secret.unlink()
    b.reload()
    assert b.peer_states() == ["up"]
    b.secret.write_text(SECRET)
    b.reload()
    until(lambda: not b.peer_states())


def test_reload_does_not_dial_a_peer_that_it_has_removed(daemons):
    a = daemons.member()
    config = daemons.directory / "kvd.toml"
    config.write_text(f'peer = "127.0.0.1:{a.port}"')
    b = daemons.member(flags=[f"--config={config}", "--grace-time=10m"])
    config.write_text("")
    b.reload()
    until(lambda: b.peer_states() == ["leaving"])
    config.write_text('cache_epoch = "1"')
    b.reload()
    assert not b.peer_states()
    assert kvd("status", "--run-dir", b.run_dir).returncode == 0  # time enough for a dial
    assert b.counter("peer_requests")["hello"] == 1


def test_reloaded_epoch_invalidates_memory_disk_and_peers_and_outlasts_a_restart(daemons, rank):
    config, ports = daemons.directory / "kvd.toml", [free_port(), free_port()]
    config.touch()
    flags = [f"--config={config}", f"--pool-file={daemons.directory / 'pool'}"]
    a = daemons.member(
        ports[1], port=ports[0], flags=[*flags, *FaultyDisk(daemons.directory / "disk").flags]
    )
    b = daemons.member(a, port=ports[1], flags=flags[:1])
    here, there = rank(a), rank(b)
    for engine in (here, there):
        engine.store(prompt("old", 5))
    until(lambda: a.status()["disk"]["entries"] == 5 and a.peer_states() == ["up"])
    config.write_text('cache_epoch = "1"')
    a.reload()
    here.store(prompt("new", 5))
    assert (here.fetch(prompt("old", 5)), there.fetch(prompt("new", 5))) == (0, 0)
    until(lambda: a.peer_states() == b.peer_states() == ["incompatible"])
    b.reload()
    until(lambda: a.peer_states() == b.peer_states() == ["up"])
    assert (there.fetch(prompt("old", 5)), there.fetch(prompt("new", 5))) == (0, 5)
    a.stop()
    a.start()
    assert (a.status()["pool"]["entries"], here.fetch(prompt("old", 5))) == (5, 0)


def test_json_log_has_no_token_and_no_secret(daemons, rank):
    injected = {
        "KVD_PORT": "tcp://10.0.0.9:7471",
        "KVD_SERVICE_HOST": "10.0.0.9",
        "KVD_PORT_7471_TCP_PORT": "7471",
    }
    flags = ["--log-format=json", "--log-level=debug", f"--events=ipc://{daemons.directory}/events"]
    engine = rank(daemon := daemons.member(flags=flags, variables=injected))
    engine.store(prompt("a", 1), tokens=[7654321] * 16)
    for tokens in ([7654321], ["7654321"] * 16):
        assert engine.cache.store([b"x"], [0], tokens=tokens).exception()
    lines = [json.loads(line) for line in daemon.log.read_text().splitlines()]
    assert {line["level"] for line in lines} == {"info", "debug"}
    assert not any(each in daemon.log.read_text() for each in ("7654321", SECRET))


def test_age_at_eviction_counts_from_the_last_use_and_a_freeze_shows_as_lag(daemons, rank):
    engine = rank(daemon := daemons.start("--eviction=lru", pool=10 * ENTRY))
    engine.store(prompt("old", 4))
    engine.store(prompt("used again", 6))
    with daemon.frozen():
        time.sleep(1.1)
    start = time.monotonic()
    engine.peek(prompt("used again", 6))
    engine.store(prompt("new", 10))
    ages = daemon.status()["histograms"]["eviction_age_seconds"][""]["buckets"]
    assert ages["+Inf"] == 10 and (ages["1.0"] == 6 or time.monotonic() > start + 0.7)
    until(lambda: daemon.status()["histograms"]["loop_lag_seconds"][""]["buckets"]["+Inf"])


def test_models_in_the_metrics_are_bounded(daemon, rank):
    engine = rank(daemon)
    for number in range(40):
        engine.client.attach(engine.memory, engine.layout, f"model {number}").lookup(
            [b"x"]
        ).result()
    lookups = [
        line for line in daemon.get("/metrics").splitlines() if line.startswith("kvd_lookups_total")
    ]
    assert len(lookups) == 33 and 'kvd_lookups_total{model="other"} 9.0' in lookups


def test_watch_shows_rates_and_outlasts_a_restart(daemon, rank):
    command = [sys.executable, "-m", "kvd", "status", "--watch", f"--run-dir={daemon.run_dir}"]
    engine = rank(daemon)
    engine.store(prompt("a", 3))
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as watch:

        def wait_for(text):
            until(
                lambda: (
                    engine.cache.lookup(prompt("a", 4)).wait() and text in watch.stdout.readline()
                )
            )

        for text in ("hits now    75.0% host", "misses now  25.0% absent", "attached    model"):
            wait_for(text)
        daemon.stop()
        wait_for("no kvd daemon answers")
        daemon.start()
        wait_for("misses now  100.0% absent")
        watch.stdout.close()
        assert not watch.stderr.read()


def doctor(*flags, **keywords):
    """The failed subjects. Each must come with its fix."""
    result = kvd("doctor", *flags, **keywords)
    lines = result.stdout.splitlines()
    failed = [number for number, line in enumerate(lines) if line.startswith("FAIL")]
    assert lines and result.returncode == bool(failed), result.stderr
    assert all(lines[number + 1].lstrip().startswith("fix: ") for number in failed)
    return {lines[number][6:17].strip() for number in failed}


def test_doctor_checks_settings_before_a_start(daemons):
    (secret := daemons.directory / "secret").write_text(SECRET)
    common = f"--run-dir={daemons.directory / 'run'}", "--pool-size=1MiB", f"--secret-file={secret}"
    for flags, failed in [
        (["--pool-file=/dev/shm/kvd-doctor", "--listen=127.0.0.1:0", "--peer=localhost:1"], set()),
        (["--pool-size=1.5tb", "--pool-file=/dev/shm/kvd-doctor"], {"memory", "pool file"}),
        (
            ["--pool-file=/var/tmp/kvd-doctor", "--disk-dir=/var/tmp/kvd", "--disk-size=9PB"],
            {"pool file", "disk"},
        ),
        ([f"--run-dir={secret}/run", "--listen=127.0.0.1:0", "--require-rdma"], {"sockets", "ucx"}),
        (["--listen=127.0.0.1:0", f"--secret-file={secret}.absent"], {"cluster"}),
        ([f"--disk-dir={secret}", "--disk-size=1GiB"], {"disk"}),
    ]:
        assert doctor(*common, *flags) == failed
    assert not os.path.exists(daemons.directory / "run")


def test_doctor_checks_a_running_daemon(daemons):
    a = daemons.member()
    flag = f"--run-dir={(b := daemons.member(a)).run_dir}"
    assert doctor(flag) == set()
    a.stop()
    (b.run_dir / "requests.sock").chmod(0o666)
    assert doctor(flag) == {"peer", "sockets"}
    with b.frozen():
        assert "daemon" in doctor(flag)
