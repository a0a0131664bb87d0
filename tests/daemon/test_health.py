"""No part of the daemon stops in silence, and a shortage of descriptors passes."""

import os
import resource
import shutil
import socket
import urllib.error
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from support import programs
from support.daemons import free_port, get, kvd, refusal, until
from support.ranks import prompt

from kvd_client import Client, Overloaded, TransferFailed, Unavailable, paths
from kvd_client.connection import Connection

pytestmark = pytest.mark.slow


def is_healthy(address):
    try:
        return get(address, "/healthz") == "ok\n"
    except urllib.error.HTTPError:
        return False


@contextmanager
def descriptor_limit(daemon, limit):
    normal = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (limit, normal[1]))
    try:
        yield
    finally:
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, normal)


def test_task_that_fails_is_logged_and_fails_the_health_check(daemons, rank):
    site = Path(__file__).parents[1] / "support/faulty_checksums"
    fault = daemons.directory / "fault"
    variables = {
        "PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")]),
        "CHECKSUM_FAULT": str(fault),
    }
    daemon = daemons.start(f"--pool-file={daemons.directory / 'pool'}", variables=variables)
    daemon.may_log_tracebacks = True
    address = daemon.status()["http"]
    engine = rank(daemon)
    assert is_healthy(address)

    fault.touch()
    engine.store(prompt("a", 5))
    until(lambda: not is_healthy(address))
    assert "MemoryError" in daemon.log.read_text()
    assert daemon.status()["lost_tasks"] == {"sealer": 1}
    assert "kvd_lost_tasks 1.0" in daemon.get("/metrics")
    assert "UNHEALTHY" in kvd("status", "--run-dir", daemon.run_dir).stdout
    assert engine.fetch(prompt("a", 5)) == 5


def test_deleted_run_directory_comes_back(daemons, rank):
    daemon = daemons.start()
    engine = rank(daemon)
    engine.store(prompt("a", 5))
    engine.client.pause().result()
    shutil.rmtree(daemon.run_dir)
    until(lambda: "is back" in daemon.log.read_text())
    assert (daemon.run_dir / "paused").exists()
    engine.client.resume().result()
    assert rank(daemon).fetch(prompt("a", 5)) == engine.fetch(prompt("a", 5)) == 5
    second = "serve", f"--run-dir={daemon.run_dir}", "--pool-size=1MiB", "--http=off"
    assert "already running" in refusal(*second)


def test_daemon_whose_run_directory_was_taken_says_so_and_leaves_it_alone(daemons):
    first = daemons.start()
    address = first.status()["http"]
    with first.frozen():
        shutil.rmtree(first.run_dir)
        second = daemons.start(run_dir=first.run_dir)
    until(lambda: not is_healthy(address))
    assert "another kvd" in first.log.read_text()
    assert first.stop() == 0
    assert (first.run_dir / paths.REQUESTS).exists()
    assert second.status()["pid"] == second.process.pid


def test_clients_are_refused_before_descriptors_run_out(daemon):
    with descriptor_limit(daemon, 128), ExitStack() as clients:
        first = clients.enter_context(Client(daemon.run_dir))
        with pytest.raises(Overloaded, match="limit of 128 file descriptors"):
            for _ in range(128):
                clients.enter_context(Client(daemon.run_dir)).ping().result(30)
        first.ping().result(30)
        assert kvd("status", "--run-dir", daemon.run_dir).returncode == 0
    until(daemon.is_idle)


def test_crowd_of_clients_at_one_instant_does_not_end_the_daemon(daemons):
    programs.require("prlimit")
    daemon = daemons.start(prefix=["prlimit", "--nofile=256"])
    crowd = []
    with daemon.frozen(), pytest.raises(Unavailable, match="try again"):
        for _ in range(250):
            crowd.append(Connection(daemon.run_dir, operator=False))
    for connection in crowd:
        assert connection.greeting.exception(30) is None
        connection.close(0)
    until(daemon.is_idle)


def test_idle_http_connections_keep_neither_clients_nor_probes_out(daemon, rank):
    address = daemon.status()["http"]
    host, _, port = address.rpartition(":")
    with descriptor_limit(daemon, 128), ExitStack() as idle:
        for _ in range(200):
            idle.enter_context(socket.create_connection((host, int(port))))
        assert is_healthy(address)
        assert rank(daemon).store(prompt("a", 5)).stored == 5


def pulls(writer, reader):
    hashes = prompt(os.urandom(8), 5)
    writer.store(hashes)
    with suppress(TransferFailed):
        return reader.fetch(hashes) == 5
    return False


@pytest.mark.parametrize("short", ["holder", "puller"])
def test_pulls_work_after_a_shortage_of_descriptors_in_the_first(daemons, rank, short):
    holder = daemons.member(flags=["--peer-timeout=1s"])
    puller = daemons.member(holder, flags=["--peer-timeout=1s"])
    writer = rank(holder)
    reader = rank(puller)
    writer.store(prompt("before", 1))
    reader.store(prompt("before", 1))
    with descriptor_limit(holder if short == "holder" else puller, 3):
        assert not pulls(writer, reader)
    until(lambda: pulls(writer, reader))


def test_ucx_listens_again_after_a_shortage_of_descriptors(daemons, rank):
    port = free_port()
    holder = daemons.member(port, flags=["--peer-timeout=1s"])
    daemon = daemons.member(holder, port=port, flags=["--peer-timeout=1s"])
    writer = rank(holder)
    reader = rank(daemon)
    http_port = int(daemon.status()["http"].rpartition(":")[2])
    process = psutil.Process(daemon.process.pid)

    def ucx_ports():
        listening = {c.laddr.port for c in process.net_connections() if c.status == "LISTEN"}
        return listening - {port, http_port}

    ports = ucx_ports()
    assert len(ports) == 2
    until(lambda: holder.peer_states() == ["up"])
    with descriptor_limit(daemon, 3):
        for ucx_port in ports:
            with suppress(ConnectionError):
                socket.create_connection(("127.0.0.1", ucx_port)).close()
        until(lambda: not ucx_ports())
    until(lambda: len(ucx_ports()) == 2)
    until(lambda: pulls(writer, reader))
    reader.store(prompt("back", 5))
    until(lambda: writer.peek(prompt("back", 5)) == 5)
    assert writer.fetch(prompt("back", 5)) == 5
