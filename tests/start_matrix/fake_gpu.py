"""Makes this process look, to vLLM, like one on a node with eight cards. It cannot be undone."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
import transformers.utils
import xgrammar  # noqa: F401  # it would take the mock of cuda-python for the real one

from . import absent
from .cards import Card

CARDS_IN_NODE = 8
META = torch.device("meta")


def install(card: Card) -> None:
    """Call this before vLLM is imported: some of its modules ask about the card as they load."""
    # transformers remembers the answer, and so never tries to use the mock.
    transformers.utils.is_torchvision_available()
    absent.mock_modules()
    _describe_to_torch(card)
    _select_cuda_platform()

    # These register a shape function for each operator that exists, so they must load first.
    import vllm._cpu_ops
    import vllm._custom_ops  # noqa: F401

    absent.mock_operators()
    _complete_triton_placeholder()
    _complete_flashinfer_mock()
    _inspect_models_in_process()


def _describe_to_torch(card: Card) -> None:
    torch.version.cuda = "13.0"
    torch.cuda.get_device_properties = _returns(card)
    torch.cuda.get_device_capability = _returns((card.major, card.minor))
    torch.cuda.get_device_name = _returns(card.name)
    torch.cuda.current_device = _returns(0)
    torch.cuda.is_current_stream_capturing = _returns(False)
    torch.cuda.Stream = Inert
    torch.cuda.Event = Inert
    torch.accelerator.current_device_index = _returns(0)
    torch.accelerator.device_index = _returns(nullcontext())
    torch.accelerator.empty_cache = _returns(None)


def _select_cuda_platform() -> None:
    import vllm.platforms

    # This is the CUDA platform that asks torch about the card. The other one asks the driver.
    detectors = vllm.platforms.builtin_platform_plugins
    detectors.clear()
    detectors["cuda"] = _returns("vllm.platforms.cuda.NonNvmlCudaPlatform")
    platform = type(vllm.platforms.current_platform)
    platform.device_count = _returns(CARDS_IN_NODE)
    platform.is_pin_memory_available = _returns(False)


def _complete_triton_placeholder() -> None:
    """vLLM's own stand-in for Triton has only what the modules that load on a CPU need."""
    from vllm.triton_utils import triton
    from vllm.utils.math_utils import next_power_of_2

    def config(kwargs=None, num_warps=4, num_stages=3, **others):
        return SimpleNamespace(kwargs=kwargs, num_warps=num_warps, num_stages=num_stages, **others)

    triton.Config = config
    triton.next_power_of_2 = next_power_of_2


def _complete_flashinfer_mock() -> None:
    """The backend does arithmetic on this size when a layer is built."""
    import flashinfer.utils

    flashinfer.utils.get_trtllm_gen_multi_ctas_kv_counter_bytes = _returns(1024)


def _inspect_models_in_process() -> None:
    """vLLM would import each model's class in a new interpreter, which has no card."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()


def _returns(value):
    return lambda *arguments, **keywords: value


class Inert:
    """A stream or an event. Layers make them when they are built, and use them only to run."""

    def __init__(self, *arguments, **keywords):
        pass


class CudaOnMeta(torch.overrides.TorchFunctionMode):
    """Puts tensors that are meant for the card on the meta device, where they take no memory."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.cuda:
            return arguments[0].to(META)
        keywords = dict(keywords or {})
        keywords.pop("pin_memory", None)
        device = keywords.get("device")
        if isinstance(device, int) or _is_cuda(device):
            keywords["device"] = META
        if function is torch.Tensor.to:
            arguments = [META if _is_cuda(argument) else argument for argument in arguments]
        return function(*arguments, **keywords)


def _is_cuda(value) -> bool:
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")
