"""Usage: build_lmcache.py ROOT

Compiles LMCache's CUDA kernels for this machine's torch and GPU, in its unpacked archive.
"""

import shutil
import sys
import sysconfig
from pathlib import Path

from torch.utils import cpp_extension

root = Path(sys.argv[1])
source = root / "csrc"
build = root / "build"
build.mkdir(exist_ok=True)
cpp_extension.load(
    name="cuda_ops",
    sources=[str(path) for path in (source / "cuda").iterdir() if path.suffix in (".cu", ".cpp")],
    extra_cflags=["-O3"],
    extra_include_paths=[str(source)],
    build_directory=str(build),
    is_python_module=False,
)
suffix = sysconfig.get_config_var("EXT_SUFFIX")
shutil.copy(build / "cuda_ops.so", root / f"site/lmcache/cuda_ops{suffix}")
