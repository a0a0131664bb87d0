"""Starts each contender's servers, one for each node."""

from functools import partial

from bench.gpu import contenders as gpu
from kvd.bench import launch, vllm_server

_CPU_BLOCK_TOKENS = 128


def no_connector(deployment, nodes):
    return [deployment.engine(name=f"vllm-{node}") for node in range(nodes)]


def kvd(deployment, nodes, **options):
    setup = deployment.setup
    daemons = deployment.daemons()
    pool = setup.workload.pool_bytes
    if nodes == 1:
        members = [daemons.start(*setup.kvd_flags, pool=pool)]
    elif launch.has_ucx():
        ports = [launch.free_port() for _ in range(nodes)]
        member = partial(daemons.member, flags=setup.kvd_flags, variables={"UCX_TLS": "tcp"})
        # Each names the next before that has started, and reaches it while the servers start.
        members = [member(*set(ports) - {port}, port=port, pool=pool) for port in ports]
    else:
        raise gpu.Unavailable("UCX is not installed")
    deployment.other_processes = [daemon.process for daemon in members]
    return [
        deployment.engine(
            vllm_server.connector(daemon.run_dir, weights_id="seeded", **options), f"vllm-{node}"
        )
        for node, daemon in enumerate(members)
    ]


def lmcache(deployment, nodes):
    """All nodes share one server with the memory of all, so nothing has to cross a network."""
    setup = deployment.setup
    flags = [] if setup.on_gpu else [f"--chunk-size={_CPU_BLOCK_TOKENS}"]
    transfer = gpu.start_lmcache(deployment, nodes * setup.workload.pool_bytes, flags)
    return [
        deployment.engine(transfer, f"vllm-{node}", gpu.LMCACHE_VARIABLES) for node in range(nodes)
    ]


CONTENDERS = {
    "none": ("no connector", no_connector),
    "kvd": ("kvd", kvd),
    "lmcache": ("LMCache", lmcache),
    "kvd-layerwise": ("kvd, layerwise", partial(kvd, load="layerwise")),
}
