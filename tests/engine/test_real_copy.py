"""As in the example Deployment: only `kvd_client` is on PYTHONPATH, and kvd is not installed."""

import json
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
import yaml
from support import models
from support.daemons import until
from support.made_up import fresh
from support.tools import DEPLOY

from kvd.bench import vllm_server

pytestmark = pytest.mark.timeout(600)


def test_stock_vllm_caches_with_a_copy_of_the_client(daemons, daemon, tmp_path, monkeypatch):
    venv.create(stock := tmp_path / "stock", symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": stock}))
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(word in each.name for word in ("kvd", "ucx", "cupy", "valkey")):
            (site / each.name).symlink_to(each)
    shutil.copytree(DEPLOY.parent / "kvd_client", tmp_path / "client/kvd_client")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert subprocess.run(
        [stock / "bin/python", "-c", "import kvd_client"], capture_output=True
    ).returncode

    example = next(yaml.safe_load_all((DEPLOY / "kubernetes/vllm-cache.yaml").read_text()))
    transfer = json.loads(example["spec"]["template"]["spec"]["containers"][0]["args"][-1])
    variables = {"PYTHONPATH": str(tmp_path / "client"), "KVD_RUN_DIR": str(daemon.run_dir)}
    flags = "--skip-tokenizer-init", "--max-model-len=1024", "--no-enable-prefix-caching"
    model, prompt = models.make("llama", tmp_path / "model"), fresh(700)
    with monkeypatch.context() as patch:
        patch.setattr("sys.executable", str(stock / "bin/python"))
        server = daemons.enter_context(
            vllm_server.launch(transfer, tmp_path / "log", *flags, model=model, variables=variables)
        )
    server.wait()
    cold = server.complete(prompt)
    until(lambda: daemon.status()["pool"]["entries"] == 5)
    warm = server.complete(prompt)
    assert (cold.cached_tokens, warm.cached_tokens, warm.tokens) == (0, 640, cold.tokens)
