"""Stands in for what `pip install vllm` brings to a GPU machine and a CPU environment lacks.

vLLM passes over a backend whose library does not import, so these must import for it to choose
as it would on a real card. Each is a module in which every name exists.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest import mock

import torch

LIBRARIES = (
    "cuda",
    "cutlass",
    "flashinfer",
    "quack",
    "tilelang",
    "tokenspeed_mla",
    "torchvision",
    "triton_kernels",
)
EXTENSIONS = (
    "vllm._C_stable_libtorch",
    "vllm._deepselect_C",
    "vllm._flashkda_C",
    "vllm._flashmla_C",
    "vllm._flashmla_extension_C",
    "vllm._moe_C_stable_libtorch",
    "vllm.third_party.deep_gemm",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
    "vllm.vllm_flash_attn.cute",
)
OPERATOR_NAMESPACES = ("_C", "_C_cache_ops", "_C_cuda_utils", "_flashkda_C", "_moe_C")


class MockModule(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        value = mock.MagicMock(name=f"{self.__name__}.{name}")
        setattr(self, name, value)
        return value


class MockImporter:
    """A finder and loader for the absent modules and all of their submodules."""

    def find_spec(self, name, path=None, target=None):
        for package in LIBRARIES + EXTENSIONS:
            if name == package or name.startswith(f"{package}."):
                return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MockModule(spec.name)

    def exec_module(self, module):
        module.__version__ = "999.0"
        module.__file__ = __file__


def mock_modules() -> None:
    sys.meta_path.insert(0, MockImporter())


def mock_operators() -> None:
    """Layers look their kernels up in `torch.ops` when they are built."""
    for namespace in OPERATOR_NAMESPACES:
        setattr(torch.ops, namespace, MockModule(namespace))
    torch.ops._flashkda_C.get_workspace_size.return_value = 1024
