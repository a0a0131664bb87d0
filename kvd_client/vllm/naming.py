"""Names the weights that an engine has now, from its workers' reports and its weights version.

| Weights           | Version   | Name                                         |
|-------------------|-----------|----------------------------------------------|
| as at the start   | never set | that of their files                          |
| changed           | never set | a random one, so the engine shares nothing   |
| any               | set       | a digest of the version and their checksum   |

An engine never uses one name for two states of its weights. If the checksum that replicas compare
cannot tell them apart, the second gets a random name.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from typing import NamedTuple

from ..engine.identity import Fields
from ..pytorch import checksums
from .compat.engine import DEFAULT_VERSION
from .metadata import Report

_SET_VERSION = "give replicas with equal weights one new version through /update_weight_version"
_MOST_NAMES = 1024


class Name(NamedTuple):
    fields: Fields
    refusal: str | None = None  # why no other engine can have it
    is_of_start: bool = False


class _State(NamedTuple):
    digests: tuple[bytes, ...]  # by rank
    unseen_updates: int


class _PrivateName(NamedTuple):
    state: _State
    name: str


class Naming:
    def __init__(self, *, sees_all_ranks: bool) -> None:
        self._sees_all_ranks = sees_all_ranks
        self.updates = 0  # grows whenever the weights have changed, even if they changed back
        self._unseen_updates = 0  # that may have changed weights which the checksums do not cover
        self._was_disowned = False
        self._states: dict[str, _State] = {}  # by shared name
        self._private: _PrivateName | None = None

    def disown_start(self) -> None:
        """The operator has reset the cache, and no version says what has changed."""
        self._was_disowned = True
        self._private = None

    def name(self, reports: Sequence[Report], version: str, *, had_rpc: bool) -> Name:
        identity = reports[0].identity
        weights = [report.weights for report in reports]
        is_partial = not self._sees_all_ranks or any(rank.checksum.is_partial for rank in weights)
        if is_partial and (had_rpc or any(rank.was_written for rank in weights)):
            self._unseen_updates += 1
        self.updates = self._unseen_updates + sum(rank.changes for rank in weights)
        state = _State(tuple(rank.checksum.local for rank in weights), self._unseen_updates)

        if version != DEFAULT_VERSION and not all(rank.checksum.local for rank in weights):
            refusal = "a worker cannot read its weights for a checksum, as its log says"
        elif version != DEFAULT_VERSION:
            checksum = checksums.of_whole_model(rank.checksum for rank in weights)
            digest = hashlib.sha256(json.dumps([version, checksum]).encode()).hexdigest()
            name = f"updated {digest[:40]}"
            if self._claim(name, state):
                return Name(identity.with_weights(name))
            refusal = f"its weights have changed again under one version; {_SET_VERSION}"
        elif self._unseen_updates or not all(rank.is_as_at_start for rank in weights):
            refusal = f"its weights have changed, but their version has not; {_SET_VERSION}"
        elif self._was_disowned:
            refusal = f"its external cache was reset; restart it, or {_SET_VERSION}"
        elif identity.doubt:
            return Name(identity.at_start, identity.doubt)
        else:
            return Name(identity.at_start, is_of_start=True)

        if not self._private or self._private.state != state:
            self._private = _PrivateName(state, f"private {os.urandom(16).hex()}")
        return Name(identity.with_weights(self._private.name), refusal)

    def _claim(self, name: str, state: _State) -> bool:
        """Returns False if the name already stands for another state."""
        if len(self._states) > _MOST_NAMES:
            del self._states[next(iter(self._states))]
        return self._states.setdefault(name, state) == state
