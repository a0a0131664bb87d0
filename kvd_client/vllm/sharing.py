"""Decides which namespace and salt a request's KV belongs to, while weights and adapters change.

Anything that may have changed the weights opens an inquiry: an RPC to the workers, a reset of the
prefix cache (which a pause and a sleep include), a new weights version, or a worker's own word.
Until every worker has answered with its checksums, nothing is looked up or stored. If the weights
or their name have changed, a new era begins, and otherwise nothing is lost.

What must stay true:

- A request gets its scope when it is admitted, and stores only while that scope is current. So KV
  that was computed with two sets of weights is never stored.
- vLLM's own caches keep what the old weights computed until they are reset. A request that builds
  on them gets no scope.
- Workers are never asked while the engine sleeps, since their weights may be unmapped.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..caller import Caller
from ..engine.identity import Fields, name_of
from ..engine.planner import Sizes
from ..engine.request import KeySpace
from ..layout import Namespace
from ..wire import KeyScheme, tenant_of
from . import compat, keys, parallel
from .compat.engine import DEFAULT_VERSION, Engine
from .log import log
from .metadata import AdapterKey, Jobs, Outcomes, Report, Salt, adapter_key
from .naming import Name, Naming

# Requests wait this many steps for an answer. It normally takes one for each pipeline stage.
_MOST_STEPS = 1000


@dataclass(frozen=True, eq=False)
class Era:
    """A time with one state of the weights, under one name."""

    namespaces: tuple[Namespace, ...]  # one for each cache group
    former: tuple[Namespace, ...] | None  # where kvd 0.1 kept the same KV
    updates: int

    @property
    def name(self) -> str:
        return self.namespaces[0].name


@dataclass(frozen=True, eq=False)
class _Adapter:
    """A time with one content of an adapter."""

    salt: Salt


_NO_ADAPTER = _Adapter(b"")


class Scope(NamedTuple):
    """The weights and the adapter that a request computes with. Both are compared by identity."""

    era: Era
    adapter: _Adapter

    @classmethod
    def without_adapter(cls, era: Era) -> "Scope":
        return cls(era, _NO_ADAPTER)

    def key_space(self, request: Any) -> KeySpace:
        salt = self.adapter.salt or b""
        namespaces = tuple(namespace.salted(salt) for namespace in self.era.namespaces)
        former = None
        # The former name did not cover how media are processed.
        if self.era.former and not request.mm_features:
            former = tuple(namespace.salted(salt) for namespace in self.era.former)
        return KeySpace(namespaces, former, tenant_of(request.cache_salt))


class _LocalCache:
    """Whether one of vLLM's own caches may hold what earlier weights computed."""

    def __init__(self) -> None:
        self.is_used = False
        self.is_stale = False

    def reset(self) -> None:
        self.is_used = False
        self.is_stale = False


class Sharing:
    def __init__(
        self,
        config: Any,
        sizes: Sizes,
        client: Caller,
        engine: Engine,
        block_pool: Any,
        on_first_reports: Callable[[list[Report]], None],
    ) -> None:
        self.era: Era | None = None
        self._scheme_of = partial(keys.scheme_of, config, sizes)
        self._keys: KeyScheme | None = None  # of the era
        self._client = client
        self._engine = engine
        self._on_first_reports = on_first_reports
        self._label = str(config.model_config.served_model_name)
        self._ranks = parallel.ranks(config)
        self._has_prefix_cache = config.cache_config.enable_prefix_caching
        self._moves_weights = compat.moves_weights(config)
        self._naming = Naming(sees_all_ranks=not compat.borrows_experts(config))
        self._version = DEFAULT_VERSION
        self._refusal: str | None = None
        self._has_stopped_storing = False
        self._move_to: Fields | None = None
        self._described: object = None

        self._inquiry = 1
        self._reports: dict[int, Report] | None = {}  # by rank; None while no inquiry is open
        self._had_rpc = False
        self._is_awaited = False  # A request waits for the answer, so the engine is awake.
        self._steps_waited = 0

        self._adapters: dict[AdapterKey, _Adapter] = {}
        self._latest_salts: dict[str, bytes] = {}  # by the adapter's name, the most recent last
        self._fresh_adapters: set[AdapterKey] = set()
        self._adapters_to_identify: dict[AdapterKey, Any] = {}
        self._prefix_cache = _LocalCache()
        self._encoder_cache = _LocalCache()
        self._salts_in_prefix_cache: dict[tuple[str, str], set[Salt]] = defaultdict(set)

        engine.after_rpc(self._after_rpc)
        engine.after_adapter_change(self._fresh_adapters.clear)
        engine.after_encoder_reset(self._encoder_cache.reset)
        compat.after_local_reset(block_pool, self._after_local_reset)

    @property
    def is_settled(self) -> bool:
        """Whether no inquiry is open. A new weights version opens one."""
        if self._engine.weights_version != self._version:
            self._version = self._engine.weights_version
            self._inquire()
        return self._reports is None

    @property
    def is_worth_waiting_for(self) -> bool:
        return self._steps_waited < _MOST_STEPS

    def needs_steps(self) -> bool:
        """vLLM asks after every call to it. An idle engine settles too, for `kvd status`."""
        is_settled = self.is_settled
        self._describe()
        if self._engine.may_be_asleep:
            return False
        return self._move_to is not None or (not is_settled and self.is_worth_waiting_for)

    def knows(self, request: Any) -> bool:
        """Whether `scope_of` can be called. If not, the workers are asked."""
        lora = request.lora_request
        if lora and adapter_key(lora) not in self._fresh_adapters:
            self._adapters_to_identify[adapter_key(lora)] = lora
            return False
        return self.is_settled

    def note_waiting_request(self) -> None:
        self._is_awaited = True

    def scope_of(self, request: Any) -> Scope | None:
        """Returns None if kvd cannot name the KV that the request will compute."""
        adapter = self._adapter_of(request)
        if request.lora_request and adapter:
            self._note_in_prefix_cache(adapter_key(request.lora_request), adapter.salt)
        if not self.era or not adapter or adapter.salt is None:
            return None
        if request.mm_features and self._encoder_cache.is_stale:
            return None
        return Scope(self.era, adapter)

    def trusts_local_hit(self, request: Any) -> bool:
        """Whether all that vLLM's prefix cache has for it is of the present weights and adapter."""
        lora = request.lora_request
        salts = self._salts_in_prefix_cache[lora.lora_name, lora.lora_path] if lora else ()
        return not self._prefix_cache.is_stale and len(salts) <= 1

    def is_current(self, scope: Scope, request: Any) -> bool:
        return (
            self.is_settled and scope.era is self.era and scope.adapter is self._adapter_of(request)
        )

    def note_request(self, request: Any) -> None:
        """It has been admitted, so vLLM's caches get its KV and its media."""
        if request.mm_features:
            self._encoder_cache.is_used = True
        if self._has_prefix_cache:
            self._prefix_cache.is_used = True
            if request.mm_features and self._encoder_cache.is_stale:
                self._prefix_cache.is_stale = True

    def reset(self) -> None:
        """A pause and a sleep call this too. Only the checksums then say what has changed."""
        if not self._engine.is_paused and self._engine.weights_version == DEFAULT_VERSION:
            self._naming.disown_start()
            self._inquire()

    def end_step(self, jobs: Jobs, *, computes: bool) -> None:
        if not self.is_settled and (computes or self._is_awaited or not self._engine.may_be_asleep):
            jobs.inquiry = self._inquiry
        jobs.adapters_to_identify = list(self._adapters_to_identify.values())
        jobs.move_to = self._move_to
        is_asking = jobs.inquiry is not None or bool(jobs.adapters_to_identify)
        self._steps_waited = self._steps_waited + 1 if is_asking else 0
        self._move_to = None
        self._is_awaited = False
        self._describe()

    def update(self, outcomes: Outcomes) -> None:
        self._has_stopped_storing |= outcomes.stopped_storing
        for key, salt in outcomes.adapters:
            self._learn_adapter(key, salt)
        if outcomes.wants_inquiry:
            self._inquire()
        if not self.is_settled and self._reports is not None:
            for report in outcomes.reports:
                if report.inquiry == self._inquiry:
                    self._reports[report.rank] = report
            if len(self._reports) == self._ranks:
                self._settle([self._reports[rank] for rank in range(self._ranks)])
        self._describe()

    def _inquire(self) -> None:
        self._inquiry += 1
        self._reports = {}
        self._steps_waited = 0

    def _after_rpc(self) -> None:
        self._had_rpc = True
        self._fresh_adapters.clear()
        self._inquire()

    def _after_local_reset(self) -> None:
        """Whoever writes to the weights in some other way must reset the prefix cache."""
        self._prefix_cache.reset()
        self._salts_in_prefix_cache.clear()
        if not self._moves_weights:
            self._inquire()

    def _settle(self, reports: list[Report]) -> None:
        if not self.era:
            self._on_first_reports(reports)
        name = self._naming.name(reports, self._version, had_rpc=self._had_rpc)
        self._reports = None
        self._had_rpc = False
        identity = reports[0].identity
        earlier_name = self.era.name if self.era else name_of(identity.at_start)
        is_updated = self._naming.updates != (self.era.updates if self.era else 0)
        is_renamed = name_of(name.fields) != earlier_name
        if is_updated:
            for cache in (self._prefix_cache, self._encoder_cache):
                cache.is_stale = cache.is_used
        if is_renamed:
            self._move_to = name.fields
        if is_updated or is_renamed or not self.era:
            self._begin_era(name, reports[0])
        if is_renamed:
            log.info(
                "kvd moves to the namespace %s, for version %r",
                name_of(name.fields)[:16],
                self._version,
            )

    def _begin_era(self, name: Name, report: Report) -> None:
        namespaces = tuple(replace(group, name=name_of(name.fields)) for group in report.namespaces)
        self.era = Era(
            namespaces,
            report.former_namespaces if name.is_of_start else None,
            self._naming.updates,
        )
        self._keys = self._scheme_of(namespaces)
        self._refusal = name.refusal
        if report.identity.has_random_hashes:
            self._refusal = (
                "its prefix_caching_hash_algo draws a seed of its own; set PYTHONHASHSEED to share"
            )
        if self._refusal:
            log.warning(
                "this engine no longer shares kvd entries or hand-offs with any other: %s",
                self._refusal,
            )

    def _adapter_of(self, request: Any) -> _Adapter | None:
        if not request.lora_request:
            return _NO_ADAPTER
        return self._adapters.get(adapter_key(request.lora_request))

    def _learn_adapter(self, key: AdapterKey, salt: Salt) -> None:
        self._adapters_to_identify.pop(key, None)
        self._fresh_adapters.add(key)
        if key not in self._adapters or self._adapters[key].salt != salt:
            self._adapters[key] = _Adapter(salt)
            self._note_in_prefix_cache(key, salt)
        if salt and self._latest_salts.get(key.name) != salt:
            self._latest_salts.pop(key.name, None)
            self._latest_salts[key.name] = salt
            self._described = None

    def _note_in_prefix_cache(self, key: AdapterKey, salt: Salt) -> None:
        if self._has_prefix_cache:
            self._salts_in_prefix_cache[key.name, key.path].add(salt)

    def _describe(self) -> None:
        """Tells the daemon what `kvd status` shows."""
        refusal = self._refusal
        if self._has_stopped_storing:
            refusal = "a forward pass failed, so it stores nothing; restart it"
        elif self._reports is not None and not self.is_worth_waiting_for:
            refusal = "its workers do not report their weights"
        caveat = self._caveat()
        description = (self.era, self._version, refusal, caveat)
        if self.era and description != self._described:
            self._described = description
            self._client.describe_engine(
                self._label,
                self.era.name,
                self._version,
                refusal,
                caveat,
                keys=self._keys,
                former_namespace=self.era.former[0].name if self.era.former else "",
                adapters=self._latest_salts,
                reports_loads=True,
            )

    def _caveat(self) -> str | None:
        if self._reports is not None and self._engine.may_be_asleep:
            return "its weights are checked again when it resumes"
        if self._encoder_cache.is_stale:
            return (
                "vLLM's encoder cache predates the weights, so media go uncached; "
                "call /reset_encoder_cache"
            )
        if self._prefix_cache.is_stale:
            return (
                "vLLM's prefix cache predates the weights, so its hits go uncached; "
                "call /reset_prefix_cache"
            )
        return None
