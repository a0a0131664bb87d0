"""Which entries to evict first.

The index talks to `order.EvictionOrder`, which holds one `policy.Policy`. To add a policy, write
one file like lru.py and name its class in `POLICIES`. The tests and `kvd replay` then cover it.
To offer it to operators, add its name to the `eviction` setting.
"""

from collections.abc import Callable

from ..table import Table
from .history import History
from .lru import LruPolicy
from .policy import Policy
from .reuse import ReusePolicy

POLICIES: dict[str, Callable[[Table, History], Policy]] = {"reuse": ReusePolicy, "lru": LruPolicy}
DEFAULT_POLICY = "reuse"
