from contextlib import ExitStack, closing

import pytest
import zmq

pytest.register_assert_rewrite("support")

from support.daemons import SECRET, Daemons, ForkedDaemon  # noqa: E402
from support.ranks import Rank  # noqa: E402

from kvd.cluster.secret import Secret  # noqa: E402

WITH_GPU_TESTS = ("devices", "test_conformance.py", "test_layers.py", "test_vmm.py")


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` must work on a machine without torch, vLLM or Hypothesis."""
    wanted = collection_path.name in WITH_GPU_TESTS
    return (config.option.markexpr == "gpu" and not wanted) or None


@pytest.fixture
def daemons():
    with Daemons() as group:
        group.kind = ForkedDaemon
        yield group


@pytest.fixture
def daemon(daemons):
    return daemons.start()


@pytest.fixture
def rank(daemons):
    """Makes clients with attached memory. Afterwards, every daemon must be idle again."""
    with ExitStack() as stack:
        yield lambda *arguments, **keywords: stack.enter_context(Rank(*arguments, **keywords))
    daemons.wait_until_idle()


@pytest.fixture
def caller(daemons):
    """A socket with the cluster's keys, not yet connected."""
    (path := daemons.directory / "key").write_text(SECRET)
    with zmq.Context() as context, closing(context.socket(zmq.DEALER)) as socket:
        socket.linger, socket.rcvtimeo = 0, 30_000
        Secret.read(path).secure_caller(socket)
        yield socket


@pytest.fixture(scope="session")
def minio():
    from support.stores import Minio

    with Minio() as server:
        yield server


@pytest.fixture
def directory_store(daemons):
    from support.stores import DirectoryStore

    return DirectoryStore(daemons.directory / "store")


@pytest.fixture
def bucket_store(minio, daemons):
    """The gateway outlives the daemons, which write as they stop."""
    from support.stores import BucketStore

    return daemons.enter_context(BucketStore(minio))


@pytest.fixture(params=["directory", "bucket"])
def store(request):
    return request.getfixturevalue(f"{request.param}_store")
