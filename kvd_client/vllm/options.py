"""Reads the connector's options from `kv_connector_extra_config`."""

from collections.abc import Mapping
from typing import Any

import msgspec

from ..engine.options import Options
from ..errors import BadRequest

__all__ = ["Options", "parse"]


def parse(extra_config: Mapping[str, Any]) -> Options:
    try:
        return msgspec.convert(extra_config, Options, strict=False)
    except msgspec.ValidationError as error:
        keys = ", ".join(Options.__struct_fields__)
        raise BadRequest(f"kv_connector_extra_config: {error}. kvd's keys are {keys}") from None
