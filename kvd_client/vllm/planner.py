"""The planner under its released path. It lives in `kvd_client.engine.planner`."""

from ..engine.planner import (
    Group,
    Sizes,
    handoff_wants,
    hold_limit,
    load_ranges,
    offer,
    store_range,
    wants,
)

__all__ = [
    "Group",
    "Sizes",
    "handoff_wants",
    "hold_limit",
    "load_ranges",
    "offer",
    "store_range",
    "wants",
]
