"""Two simulated GPUs, in place of the CUDA driver's functions. All of kvd's own code stays real.

Processes share a directory ($SIMULATED_GPU): allocations and interprocess events are files in it.
Streams are threads, so work really is asynchronous. Breaking a rule of CUDA's returns its error and
is written to `violations`. A test injects a fault by writing an error's name to `fail-FUNCTION`.

Each kind of call first goes to the real library, which checks the arguments and then finds that
there is no driver. The copy kernel is compiled by the real NVRTC, and its source is run on the CPU.
The native copy loop gets the same functions, through C function pointers.
"""

import ctypes
import functools
import re
from contextlib import suppress

from cuda.bindings import driver as cu

import kvd_client.driver

from .driver import Driver
from .native import EntryPoints, status_code


def as_tensor(memory):
    return tensor_at(memory.address, len(memory.host))


def tensor_at(address, nbytes):
    """A torch tensor over GPU memory. It and its views say that they are on a GPU."""
    import torch

    class SimulatedTensor(torch.Tensor):
        is_cuda = True

    raw = (ctypes.c_char * nbytes).from_address(address)
    return torch.frombuffer(raw, dtype=torch.int8).as_subclass(SimulatedTensor)


@functools.cache
def has_real_driver():
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


def _checked(real, simulated):
    seen = set()

    def function(*arguments):
        kinds = tuple(type(each[0] if isinstance(each, list) else each) for each in arguments)
        if kinds not in seen and not has_real_driver():  # which would act on the made-up handles
            with suppress(
                RuntimeError
            ):  # no driver; wrong arguments raise TypeError or OverflowError first
                real(*arguments)
            seen.add(kinds)
        return simulated(*arguments)

    return function


def install(set_attribute):
    """`set_attribute` is `setattr`, or pytest's, which can be undone."""
    import cupy

    driver = Driver()

    def as_bindings(name):
        returns = (
            getattr(cu, name).__doc__.partition("Returns\n-------\n")[2].partition("See Also")[0]
        )
        count = len(re.findall(r"^\w+ : ", returns, re.M))

        def function(*arguments):
            status, value = driver.invoke(name, *arguments)
            values = (
                [None] * count if value is None else value if isinstance(value, tuple) else [value]
            )
            assert len(values) == count or name == "cuMemcpyBatchAsync", (
                f"{name} returns {count} values"
            )
            return status_code(status), *values[:count]

        return function

    class DriverError(RuntimeError):
        pass

    def as_cupy(name):
        def function(*arguments):
            status, value = driver.invoke(name, *arguments)
            if status != "SUCCESS":
                raise DriverError(status)
            return value

        return function

    set_attribute(kvd_client.driver, "entry_point", EntryPoints(driver))
    in_cupy = {"cuModuleLoadData": "moduleLoadData", "cuModuleGetFunction": "moduleGetFunction"}
    for name in filter(lambda name: name.startswith("cu") and hasattr(cu, name), dir(Driver)):
        if name in in_cupy:
            set_attribute(
                cupy.cuda.driver,
                in_cupy[name],
                _checked(getattr(cupy.cuda.driver, in_cupy[name]), as_cupy(name)),
            )
        else:
            set_attribute(cu, name, _checked(getattr(cu, name), as_bindings(name)))
    return driver
