"""What goes into each archive of the bundle.

Each function fills `root`, with Python packages under `root/site`, and returns the wheels in it.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from . import fatbin, wheels

PROJECT = Path(__file__).parents[3]
BENCHMARK = PROJECT / "tests/bench/gpu"
NOT_SOURCE = shutil.ignore_patterns("__pycache__", "*.so")
HOPPER = 90

# vLLM imports these only for other models, quantization, tool calls, tracing or other loaders.
UNUSED_BY_VLLM = """
    anthropic depyf fastapi-cli fastapi-cloud-cli fastar fastsafetensors flashinfer-python
    humming-kernels instanttensor mcp mistral-common nvidia-cudnn-frontend nvidia-cutlass-dsl
    opentelemetry-exporter-otlp outlines-core pynvvideocodec quack-kernels tilelang tokenspeed-mla
    torchaudio torchcodec
"""
UNUSED_VLLM_FILES = """
    vllm/vllm-rs vllm/_moe_C* vllm/_deepselect_C* vllm/_flashkda_C* vllm/_flashmla*_C*
    vllm/third_party/deep_gemm vllm/third_party/fmha_sm100
"""
# Every start of vLLM imports this warm-up of one other model, and it imports the large CuTe DSL.
UNUSED_WARM_UP = "vllm/model_executor/warmup/minimax_m3_msa_warmup.py"
EMPTY_WARM_UP = "def minimax_m3_msa_warmup(worker):\n    pass\n"
FOR_PEERS = ("libucx", "cryptography")
UNUSED_UCX_FILES = "libucx/bin lib*/include **/*.a **/*perftest*"
UNUSED_NIXL_FILES = """
    nixl_ep* **/*perftest* *.libs/libaws* *.libs/libazure* *.libs/libxml2* *.libs/libgusli*
    **/libplugin_[!U]*
"""


class Packing(NamedTuple):
    target: wheels.Target
    installed: dict[str, str | None]  # on the target, or in an archive that this one needs
    root: Path
    scratch: Path

    @property
    def site(self):
        return self.root / "site"

    def add(self, requirements, unused=""):
        """Unpack what the target lacks of `requirements` and their dependencies."""
        present = self.installed | dict.fromkeys(unused.split())
        found = wheels.download_missing(requirements, present, self.target, self.scratch / "all")
        wheels.unpack(found.values(), self.target, self.site)
        return found

    def add_peers(self, *names):
        """Unpack the benchmark's releases of these, without their dependencies."""
        pins = wheels.read_list(BENCHMARK / "peers.txt")
        wanted = [pin for pin in pins if pin.partition("==")[0] in names]
        found = wheels.download(wanted, self.target, self.scratch / "peers")
        wheels.unpack(found.values(), self.target, self.site)
        return found

    def remove(self, patterns):
        for pattern in patterns.split():
            for path in list(self.site.glob(pattern)):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)

    def slim(self, pattern):
        """Take the symbols and other architectures' GPU code out of libraries."""
        for library in self.site.glob(pattern):
            subprocess.run(["strip", "--strip-unneeded", library], check=True)
            fatbin.prune(library, self.target.arch)


def _project():
    return tomllib.loads((PROJECT / "pyproject.toml").read_text())


def _build_kvd(scratch):
    """From a copy, so that no leftover of an earlier build gets into the wheel."""
    source = scratch / "source"
    for package in ("kvd", "kvd_client"):
        shutil.copytree(PROJECT / package, source / package, ignore=NOT_SOURCE)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, source)
    wheels.pip("wheel", "--no-deps", "--wheel-dir", scratch, source)
    (wheel,) = scratch.glob("kvd_cache-*-abi3-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        files = archive.namelist()
    # The build goes on without an optional extension that does not compile.
    for extension in _project()["tool"]["setuptools"]["ext-modules"]:
        if f"{extension['name'].replace('.', '/')}.abi3.so" not in files:
            sys.exit(f"{extension['name']} did not compile. Install gcc and Python's headers.")
    return wheel


def core(packing):
    wheel = _build_kvd(packing.scratch)
    needs = wheels.requirements_of(wheel, packing.target, [f"cu{packing.target.cuda}"])
    without_ucx = [need for need in needs if not need.name.startswith(FOR_PEERS)]
    found = packing.add([*without_ucx, "pytest", "pytest-timeout"])
    wheels.unpack([wheel], packing.target, packing.site)
    shutil.copytree(PROJECT / "tests", packing.root / "tests", ignore=NOT_SOURCE)
    shutil.copy(PROJECT / "pyproject.toml", packing.root)
    return found


def vllm(packing):
    found = packing.add([f"vllm=={packing.target.vllm}"], UNUSED_BY_VLLM)
    packing.remove(UNUSED_VLLM_FILES)
    (packing.site / UNUSED_WARM_UP).write_text(EMPTY_WARM_UP)
    unused_attention = 2 if packing.target.arch == HOPPER else 3
    packing.remove(f"vllm/vllm_flash_attn/_vllm_fa{unused_attention}_C*")
    packing.slim("vllm/**/*.so")
    return found


def ucx(packing):
    extra = _project()["project"]["optional-dependencies"][f"cu{packing.target.cuda}"]
    found = packing.add([need for need in extra if need.startswith(FOR_PEERS)], "cuda-toolkit")
    packing.remove(UNUSED_UCX_FILES)
    packing.slim("libucx/**/*.so*")
    return found


def lmcache(packing):
    found = packing.add(wheels.read_list(BENCHMARK / "lmcache-needs.txt"))
    found |= packing.add_peers("lmcache")
    packing.remove("lmcache/**/*.png")
    packing.slim("lmcache/*.so")
    _add_lmcache_source(packing, wheels.version_of(found["lmcache"]))
    return found


def _add_lmcache_source(packing, version):
    """The wheel's kernels load only under the torch that they were built for."""
    tool = packing.scratch / "unearth"  # unlike `pip download`, it does not run the build
    wheels.pip("install", "--target", tool, "unearth")
    command = [sys.executable, "-m", "unearth", "--no-binary", "--download", packing.scratch]
    variables = os.environ | {"PYTHONPATH": str(tool)}
    command.append(f"lmcache=={version}")
    subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, check=True)
    name = f"lmcache-{version}"
    with tarfile.open(packing.scratch / f"{name}.tar.gz") as archive:
        sources = [member for member in archive if member.name.startswith(f"{name}/csrc/")]
        archive.extractall(packing.scratch, sources, filter="data")
    shutil.move(packing.scratch / name / "csrc", packing.root)


def nixl(packing):
    found = packing.add_peers("nixl", f"nixl-cu{packing.target.cuda}")
    packing.remove(UNUSED_NIXL_FILES)
    return found


class Part(NamedTuple):
    fill: Callable[[Packing], dict[str, Path]]
    needs: tuple[str, ...]


PARTS = {
    "core": Part(core, ()),
    "vllm": Part(vllm, ("core",)),
    "lmcache": Part(lmcache, ("core", "vllm")),
    "nixl": Part(nixl, ("core", "vllm")),
    "ucx": Part(ucx, ("core",)),
}
