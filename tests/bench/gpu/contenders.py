"""Who is measured, and how each one is started."""

import json
import math
import os
import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from support.daemons import Daemons, free_port, until
from support.http import answers

from kvd.bench import launch, vllm_server

from . import engine
from .engine import BenchmarkError

CACHE_PARTS = ("ttft", "decode", "throughput")
HANDOFF_PARTS = ("handoff",)
LMCACHE_VARIABLES = engine.OFFLINE | {"LMCACHE_LOG_LEVEL": "WARNING"}


class Unavailable(Exception):
    """A contender cannot run on this machine. That is no failure."""


class Deployment(ExitStack):
    """One contender's processes. Their logs go to `logs`."""

    def __init__(self, setup, logs):
        super().__init__()
        self.setup = setup
        self.logs = logs
        self.other_processes = []  # whose CPU time counts as the contender's, beside the engines'
        logs.mkdir(parents=True, exist_ok=True)
        # One for both engines of a hand-off, because NIXL compares their paths.
        self._model = self.enter_context(launch.scratch())
        (self._model / "config.json").write_text(json.dumps(setup.workload.model_config()))

    def engine(self, transfer=None, name="vllm", variables=None):
        log = self.logs / f"{name}.log"
        starting = engine.start(self.setup, self._model, log, transfer, variables or {})
        return self.enter_context(starting)

    def daemons(self):
        daemons = self.enter_context(Daemons(show_logs=False))
        self.callback(self._keep_logs, daemons.directory)
        return daemons

    def require_gpu(self):
        if not self.setup.on_gpu:
            raise Unavailable("it needs a GPU")

    def require_modules(self, reason, *modules):
        """Import them as the engine would."""
        command = [self.setup.engine_python, "-c", f"import {', '.join(modules)}"]
        variables = os.environ | engine.OFFLINE
        result = subprocess.run(command, capture_output=True, text=True, env=variables)
        if result.returncode:
            raise Unavailable(f"{reason} ({engine.last_line(result.stderr)})")

    def _keep_logs(self, directory):
        for log in directory.glob("*.log"):
            with (self.logs / f"kvd-{log.name}").open("ab") as kept:
                kept.write(log.read_bytes())


def _transfer(connector, role="kv_both", **options):
    return {"kv_connector": connector, "kv_role": role, "kv_connector_extra_config": options}


def _kvd_transfer(daemon, role="kv_both"):
    return vllm_server.connector(daemon.run_dir, role, weights_id="seeded")


def _kvd_daemon(deployment):
    setup = deployment.setup
    return deployment.daemons().start(*setup.kvd_flags, pool=setup.workload.pool_bytes)


def no_connector(deployment):
    return [deployment.engine()]


def kvd(deployment):
    return [deployment.engine(_kvd_transfer(_kvd_daemon(deployment)))]


def offloading(deployment, connector="OffloadingConnector", **options):
    deployment.require_gpu()
    pool_bytes = deployment.setup.workload.pool_bytes
    return [deployment.engine(_transfer(connector, cpu_bytes_to_use=pool_bytes, **options))]


def synchronous_offloading(deployment):
    """Loading within the step saves a hit one step, and holds up the requests beside it."""
    return offloading(deployment, sync_load_budget_bytes=deployment.setup.workload.pool_bytes)


def lmcache(deployment):
    transfer = start_lmcache(deployment, deployment.setup.workload.pool_bytes)
    return [deployment.engine(transfer, variables=LMCACHE_VARIABLES)]


def start_lmcache(deployment, pool_bytes, flags=()):
    """Returns the `--kv-transfer-config` for the server that it has started."""
    setup = deployment.setup
    # Where this import fails, vLLM falls back to a copy of the connector that does not start.
    connector = "lmcache.integration.vllm.lmcache_mp_connector"
    deployment.require_modules("it needs LMCache, and a vLLM before 0.35", connector)
    if setup.on_gpu:
        # Without them LMCache still runs, but copies with torch, far below its best.
        deployment.require_modules("it needs its CUDA kernels", "torch", "lmcache.cuda_ops")
    port = free_port()
    http_port = free_port()
    pool_gib = math.ceil(pool_bytes / 2**30)
    command = [
        *(setup.engine_python, "-m", "lmcache.cli.main", "server"),
        *("--host=127.0.0.1", f"--port={port}"),
        *("--http-host=127.0.0.1", f"--http-port={http_port}"),
        *(f"--l1-size-gb={pool_gib}", f"--l1-init-size-gb={pool_gib}"),  # all pinned at the start
        *("--eviction-policy=LRU", "--eviction-trigger-watermark=0.9"),
        *("--max-cpu-workers=4", "--disable-observability"),
        *flags,
    ]
    log = deployment.logs / "lmcache.log"
    server = deployment.enter_context(engine.process_tree(command, log, LMCACHE_VARIABLES))
    health = f"http://127.0.0.1:{http_port}/healthcheck"
    until(lambda: server.poll() is not None or answers(health), setup.start_timeout)
    if server.poll() is not None:
        raise BenchmarkError(f"LMCache did not start. Its log ends:\n{log.read_text()[-4000:]}")
    options = {
        "lmcache.mp.host": "tcp://127.0.0.1",
        "lmcache.mp.port": port,
        "lmcache.mp.mp_transfer_mode": "lmcache_driven",  # its server copies, through CUDA IPC
        "lmcache.mp.eager_prefetch": True,
    }
    return _transfer("LMCacheMPConnector", **options)


def _kvd_pair(deployment, prefill_daemon, decode_daemon):
    return [
        deployment.engine(_kvd_transfer(prefill_daemon, "kv_producer"), "prefill"),
        deployment.engine(_kvd_transfer(decode_daemon, "kv_consumer"), "decode"),
    ]


def kvd_on_one_node(deployment):
    daemon = _kvd_daemon(deployment)
    return _kvd_pair(deployment, daemon, daemon)


def kvd_over_tcp(deployment):
    if not launch.has_ucx():
        raise Unavailable("UCX is not installed")
    setup = deployment.setup
    member = partial(
        deployment.daemons().member,
        flags=setup.kvd_flags,
        pool=setup.workload.pool_bytes,
        variables={"UCX_TLS": "tcp"},
    )
    holder = member()
    return _kvd_pair(deployment, holder, member(holder))


def nixl(deployment, transports):
    deployment.require_modules("it needs NIXL", "nixl._api")
    ucx = {
        "UCX_TLS": transports,
        "UCX_NET_DEVICES": "lo",
        "UCX_MODULES": "^ib",
        "UCX_TCP_TX_SEG_SIZE": "1M",  # as kvd sets them
        "UCX_TCP_RX_SEG_SIZE": "1M",
    }
    buffers = {"kv_buffer_device": "cuda" if deployment.setup.on_gpu else "cpu"}
    engines = []
    for name, role in [("prefill", "kv_producer"), ("decode", "kv_consumer")]:
        side_channel = {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        }
        transfer = _transfer("NixlConnector", role) | buffers
        engines.append(deployment.engine(transfer, name, ucx | side_channel))
    return engines


def nixl_over_tcp(deployment):
    return nixl(deployment, "tcp,cuda_copy" if deployment.setup.on_gpu else "tcp")


class Contender(NamedTuple):
    title: str
    start: Callable[[Deployment], list[engine.Engine]]
    parts: tuple[str, ...]


# The ones that the targets need come first, in case time runs out.
CONTENDERS = {
    "kvd": Contender("kvd", kvd, CACHE_PARTS),
    "none": Contender("no connector", no_connector, CACHE_PARTS),
    "offload": Contender("vLLM offloading", offloading, CACHE_PARTS),
    "offload-sync": Contender("vLLM offloading, sync loads", synchronous_offloading, CACHE_PARTS),
    "offload-simple": Contender(
        "vLLM simple offloading",
        partial(offloading, connector="SimpleCPUOffloadConnector"),
        CACHE_PARTS,
    ),
    "lmcache": Contender("LMCache", lmcache, CACHE_PARTS),
    "kvd-node": Contender("kvd on one node", kvd_on_one_node, HANDOFF_PARTS),
    "nixl-node": Contender("NIXL on one node", partial(nixl, transports="all"), HANDOFF_PARTS),
    "kvd-tcp": Contender("kvd over TCP", kvd_over_tcp, HANDOFF_PARTS),
    "nixl-tcp": Contender("NIXL over TCP", nixl_over_tcp, HANDOFF_PARTS),
}
