"""`kv_connector_extra_config`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from ..client import Client
from ..errors import BadRequest

_Seconds = Annotated[float, msgspec.Meta(gt=0)]


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    run_dir: str | None = None
    weights_id: str | None = None
    lookup_timeout: _Seconds = 1.0
    copy_timeout: _Seconds = 10.0
    recompute: bool = True
    handoff: bool | None = None  # None: unless inside MultiConnector
    log_requests: bool = False
    gpu_export: Literal["ipc", "fd"] = "ipc"
    compat_id: Annotated[str, msgspec.Meta(min_length=1)] | None = None

    def connect(self) -> Client:
        return Client(self.run_dir, timeout=self.copy_timeout, required=False)


def parse(extra_config: Mapping[str, Any]) -> Options:
    try:
        return msgspec.convert(extra_config, Options, strict=False)
    except msgspec.ValidationError as error:
        keys = ", ".join(Options.__struct_fields__)
        raise BadRequest(f"kv_connector_extra_config: {error}. kvd's keys are {keys}") from None
