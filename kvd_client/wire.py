"""The messages between a client and its node's daemon.

A request is `[id, body]` and its reply `[id, boot id, body]`, in msgpack. Within a protocol
version, a message may gain a field with a default, and nothing else may change.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, overload

from msgspec import Meta, Raw, Struct

from .events import Change
from .layout import MAX_BLOCK_TOKENS, MAX_SEGMENTS, Layout, Namespace

OLDEST_VERSION = 1
NEWEST_VERSION = 6
VMM_VERSION = 2  # the first with VmmMemory
DESCRIBE_VERSION = 2  # the first with Describe
PACKED_VERSION = 3  # the first with PackedHashes
FINISH_VERSION = 4  # the first with Finish
SLICE_VERSION = 4  # the first with LayerSlice
CONTROL_VERSION = 5  # the first with Erase, Locate, Prefetch, Retain, Unretain, Drain and Warm
REPORT_VERSION = 5  # the first with Loaded and CannotAttach
LAYERS_VERSION = 6  # the first with HostLayers and CudaLayers, and with pages
DEADLINE_VERSION = 6  # the first with a store's deadline

MAX_MESSAGE = 32 << 20
MAX_LIFELINE_MESSAGE = 64 << 10
MAX_BLOCKS = 1 << 17  # two million tokens, in blocks of 16
MAX_HASH_BYTES = 256
MAX_GROUPS = 64
MAX_NOTE = 64 << 10  # a block's tokens and extra keys, encoded; with more it is not announced
MAX_STORE_TOKENS = 1 << 22
MAX_EXTRA_KEYS_VALUES = 1 << 20  # in one store
MAX_EXTRA_KEYS_DEPTH = 16  # of lists and maps within each other
MAX_ALLOCATIONS = 253  # the most descriptors that Linux passes with one message
MAX_LAYERS = 512  # in a list of allocations
MAX_SENTENCE = 1024
MAX_PROMPT_TOKENS = 1 << 21
MAX_CACHE_SALT = 1 << 16
MAX_SALT_PREFIX = 128
MAX_TENANT = 256
MAX_ADAPTERS = 256  # in a description
MAX_RETENTIONS = 16  # of one request
IPC_HANDLE_BYTES = 64
NO_PAGE = -1  # in place of a page that a load is to leave out

Id = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Size = Annotated[int, Meta(ge=1, le=1 << 46)]
Hash = Annotated[bytes, Meta(min_length=1, max_length=MAX_HASH_BYTES)]
Hashes = Annotated[list[Hash], Meta(max_length=MAX_BLOCKS)]
IpcHandle = Annotated[bytes, Meta(min_length=IPC_HANDLE_BYTES, max_length=IPC_HANDLE_BYTES)]
Text = Annotated[str, Meta(max_length=128)]
Sentence = Annotated[str, Meta(max_length=MAX_SENTENCE)]
Salt = Annotated[bytes, Meta(max_length=256)]
Tenant = Annotated[bytes, Meta(max_length=MAX_TENANT)]  # made by `tenant_of`
Name = Annotated[str, Meta(min_length=1, max_length=1024)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
TokenIds = Annotated[
    list[Annotated[int, Meta(ge=0, lt=1 << 32)]], Meta(max_length=MAX_PROMPT_TOKENS)
]
Identity = Annotated[dict[Text, Text], Meta(max_length=256)]
BlockIds = Annotated[list[int], Meta(max_length=MAX_BLOCKS)]
PageIds = Annotated[bytes, Meta(max_length=4 * MAX_STORE_TOKENS)]  # each a little-endian int32
# A client gives plain values. The daemon leaves them encoded until it has checked their size.
ExtraKeys = Annotated[list[Raw], Meta(max_length=MAX_BLOCKS)]


def sentence(text: str) -> str:
    """Fits a path or a user's text for the wire. It may be too long, or not be valid Unicode."""
    return text.encode(errors="backslashreplace").decode()[:MAX_SENTENCE]


def tenant_of(cache_salt: str | bytes | None) -> bytes:
    """Fits a request's `cache_salt` for the wire. A long one keeps its start and a digest."""
    salt = cache_salt.encode(errors="surrogatepass") if isinstance(cache_salt, str) else cache_salt
    if salt and len(salt) > MAX_TENANT:
        return salt[:MAX_SALT_PREFIX] + hashlib.sha256(salt).digest()
    return salt or b""


class Message(Struct, tag=str.lower, frozen=True):
    pass


class Hello(Message, frozen=True):
    """Opens a session. The client's ZMQ socket uses `session` as its routing id."""

    oldest: int
    newest: int
    session: Annotated[bytes, Meta(min_length=8, max_length=64)]
    operator: bool = False  # a command, which gets in when engines have filled the daemon


class HostMemory(Message, frozen=True):
    """A memfd, which travels beside the message."""

    nbytes: Annotated[int, Meta(ge=1)]


class CudaMemory(Message, frozen=True):
    """`nbytes` at `offset` in the allocation that `handle` names. The last five serve diagnosis."""

    gpu: Annotated[str, Meta(max_length=64)]  # UUID
    handle: IpcHandle
    offset: Id
    nbytes: Annotated[int, Meta(ge=1)]
    probe: IpcHandle  # an event; if it cannot be opened, the attach fails and not every copy
    pid: int
    shm_device: int
    free_bytes: Id  # on the GPU, before the daemon has made a context there
    uid: int | None = None


class Allocation(Struct, frozen=True, array_like=True):
    """One physical allocation, mapped `start` bytes after the first one."""

    start: Annotated[int, Meta(ge=0, le=1 << 46)]
    nbytes: Annotated[int, Meta(ge=1, le=1 << 46)]

    @property
    def end(self) -> int:
        return self.start + self.nbytes


class VmmMemory(Message, frozen=True):
    """`nbytes` at `offset` from the first allocation, with gaps where there is no allocation.

    A descriptor for each allocation travels beside the message. The rest is as in `CudaMemory`.
    """

    gpu: Annotated[str, Meta(max_length=64)]
    allocations: Annotated[list[Allocation], Meta(min_length=1, max_length=MAX_ALLOCATIONS)]
    offset: Id
    nbytes: Annotated[int, Meta(ge=1)]
    probe: IpcHandle
    pid: int
    shm_device: int
    free_bytes: Id
    uid: int


class HostLayers(Message, frozen=True):
    """Each layer is at the start of a memfd. The memfds travel beside the message."""

    sizes: Annotated[list[Size], Meta(min_length=1, max_length=MAX_ALLOCATIONS)]  # by memfd
    layers: Annotated[list[Id], Meta(min_length=1, max_length=MAX_LAYERS)]  # each one's memfd

    def __post_init__(self) -> None:
        if max(self.layers, default=0) >= len(self.sizes):
            raise ValueError(f"a layer names a memfd beyond the {len(self.sizes)} given")

    @property
    def layer_sizes(self) -> list[int]:
        return [self.sizes[memfd] for memfd in self.layers]


class CudaRegion(Struct, frozen=True, array_like=True):
    """`nbytes` at `offset` in the allocation that `handle` names."""

    handle: IpcHandle
    offset: Id
    nbytes: Size


class CudaLayers(Message, frozen=True):
    """Each layer is in a region of its own. The rest is as in `CudaMemory`."""

    gpu: Annotated[str, Meta(max_length=64)]
    layers: Annotated[list[CudaRegion], Meta(min_length=1, max_length=MAX_LAYERS)]
    probe: IpcHandle
    pid: int
    shm_device: int
    free_bytes: Id
    uid: int

    @property
    def layer_sizes(self) -> list[int]:
        return [region.nbytes for region in self.layers]


Layers = HostLayers | CudaLayers
GpuMemory = CudaMemory | VmmMemory | CudaLayers
Memory = HostMemory | HostLayers | GpuMemory


def first_version_with(memory: Memory) -> int:
    if isinstance(memory, Layers):
        return LAYERS_VERSION
    return VMM_VERSION if isinstance(memory, VmmMemory) else OLDEST_VERSION


class Attach(Message, frozen=True):
    attachment: Id
    memory: Memory
    name: Annotated[str, Meta(min_length=1, max_length=1024)]
    layouts: Annotated[tuple[Layout, ...], Meta(min_length=1, max_length=MAX_SEGMENTS)]
    label: Annotated[str, Meta(max_length=1024)] = ""
    group: Annotated[int, Meta(ge=0, lt=MAX_GROUPS)] = 0
    identity: Identity = {}  # what the name is a digest of, to tell why two engines do not share
    replaces: Sentence = ""  # the name that this client had for its earlier weights
    # With more than one, the layouts describe pages. Only a list of allocations may have that.
    pages_per_block: Annotated[int, Meta(ge=1, le=MAX_BLOCK_TOKENS)] = 1


class CannotAttach(Message, frozen=True):
    """The client could not export its memory, so the daemon has got no `Attach` to refuse."""

    attachment: Id
    label: Sentence
    reason: Sentence


class Detach(Message, frozen=True):
    attachment: Id
    returning: bool = False  # if so, the daemon keeps the device ready until the session ends


class PackedHashes(Struct, frozen=True):
    """Hashes of one length in one string, so that the daemon makes no object for each.

    It reads like a list of them. A client packs by itself, if its daemon knows of this.
    """

    width: Annotated[int, Meta(ge=1, le=MAX_HASH_BYTES)]
    data: bytes

    def __post_init__(self) -> None:
        if len(self.data) % self.width or len(self) > MAX_BLOCKS:
            raise ValueError(f"expected at most {MAX_BLOCKS} hashes of {self.width} bytes")

    def __len__(self) -> int:
        return len(self.data) // self.width

    def __iter__(self) -> Iterator[bytes]:
        return iter(self[:])

    @overload
    def __getitem__(self, index: int) -> bytes: ...

    @overload
    def __getitem__(self, index: slice) -> list[bytes]: ...

    def __getitem__(self, index: int | slice) -> bytes | list[bytes]:
        data = self.data
        width = self.width
        starts = range(0, len(data), width)[index]
        if isinstance(starts, int):
            return data[starts : starts + width]
        return [data[start : start + width] for start in starts]


AnyHashes = Sequence[bytes] | PackedHashes


class Want(Struct, frozen=True):
    """One cache group of a lookup.

    It needs the last `window` blocks before the hit's end, or all of them if that is 0. It also
    needs `beyond` blocks after the hit's end. If `is_chunked`, the blocks fall into chunks of
    `window`, and it needs only those of the chunk that has its last block. An older daemon ignores
    that, and insists on the whole window.
    """

    namespace: Namespace
    hashes: Hashes | PackedHashes
    window: Annotated[int, Meta(ge=0, le=MAX_BLOCKS)] = 0
    beyond: Annotated[int, Meta(ge=0, le=MAX_BLOCKS)] = 0
    is_chunked: bool = False


Wants = Annotated[list[Want], Meta(min_length=1, max_length=MAX_GROUPS)]


class KeyScheme(Struct, frozen=True):
    """How an engine turns a prompt's token ids into the groups of a lookup."""

    algorithm: Text  # as in vLLM's `prefix_caching_hash_algo`
    first_parent: Hash
    hash_tokens: Annotated[int, Meta(ge=1, le=MAX_BLOCK_TOKENS)]  # from one hash to the next
    lookahead: Annotated[int, Meta(ge=0, le=MAX_BLOCK_TOKENS)]  # further tokens that a hash covers
    spares_last_token: bool  # A group that needs no block `beyond` has no key that covers it.
    groups: Annotated[list[Want], Meta(max_length=MAX_GROUPS)]  # with no hashes
    proof: Hash  # the engine's own last hash of `proof_prompt`, with the cache salt PROOF_SALT


PROOF_SALT = "proof"


def proof_prompt(hash_tokens: int, lookahead: int) -> list[int]:
    return list(range(250, 250 + 2 * hash_tokens + lookahead))


class Describe(Message, frozen=True):
    """What the daemon should know of the engine that this client belongs to."""

    label: Sentence
    namespace: Sentence
    weights_version: Sentence
    refusal: Sentence | None = None  # why it shares with no other engine
    caveat: Sentence | None = None  # why some of its requests go uncached
    node: Id = 0  # this daemon's, among those that the engine's ranks are on
    nodes: Id = 1
    keys: KeyScheme | None = None
    former_namespace: Sentence = ""  # where kvd 0.1 kept the same KV
    # The salt of the present weights of each LoRA adapter, by its name.
    adapters: Annotated[dict[Sentence, Salt], Meta(max_length=MAX_ADAPTERS)] = {}
    reports_loads: bool = False  # with `Loaded`, so the daemon need not count them


class Lookup(Message, frozen=True):
    """The client draws the hit's id, so that it can release a hit that it has not heard of yet."""

    hit: Id
    groups: Wants
    readers: Annotated[int, Meta(ge=1)] = 1
    tenant: Tenant = b""
    # These two decide whether a slow tier is worth the wait. Zero stands for unknown.
    timeout: Annotated[float, Meta(ge=0)] = 0.0  # after which the client gives the lookup up
    token_seconds: Annotated[float, Meta(ge=0)] = 0.0  # what it costs to compute a token instead


class Finish(Message, frozen=True):
    """Tells the eviction policy how a request has ended. The groups name its blocks."""

    groups: Wants
    output_tokens: Id
    ending: Id | None = None  # equal for outputs that end alike, such as those that call a tool
    retain: Annotated[dict[Text, Seconds], Meta(max_length=MAX_RETENTIONS)] = {}  # by name


class Loaded(Message, frozen=True):
    """Every rank has loaded these tokens in time, so the engine will not compute them."""

    namespace: Name
    tokens: Annotated[dict[Text, Id], Meta(max_length=16)]  # by tier


class Unretain(Message, frozen=True):
    """Ends a retention that `Finish` has begun."""

    name: Text


class Issue(Message, frozen=True):
    """Keeps a slot for each block that the groups need, counting from the end of their hashes."""

    ticket: Text
    groups: Wants
    decoder: Sentence | None = None  # the address of a peer, which may fetch blocks as they come
    tenant: Tenant = b""


class Extend(Message, frozen=True):
    ticket: Text


class Pull(Message, frozen=True):
    """A lookup of all that a ticket was issued for, or nothing. The ticket names its holder."""

    hit: Id
    groups: Wants
    ticket: Text
    readers: Annotated[int, Meta(ge=1)] = 1
    tenant: Tenant = b""


class Decline(Message, frozen=True):
    """Unpins a ticket's blocks, wherever they are held."""

    ticket: Text


class Renew(Message, frozen=True):
    hit: Id


class Release(Message, frozen=True):
    hit: Id


class LayerSlice(Struct, frozen=True, array_like=True):
    """One of `slices` runs of about equal length, of an attachment's layers in each segment."""

    number: Id
    slices: Annotated[int, Meta(ge=1, le=1 << 16)]

    def among(self, layers: int) -> range:
        return range(self.number * layers // self.slices, (self.number + 1) * layers // self.slices)


class Load(Message, frozen=True):
    attachment: Id
    boot: Id
    hit: Id
    start: int
    block_ids: BlockIds
    fence: IpcHandle | None = None  # an event to wait for; required with CUDA memory
    layers: LayerSlice | None = None  # None for all
    page_ids: PageIds = b""  # in place of `block_ids`, if a block has several pages


class About(Struct, frozen=True, array_like=True):
    """What KV events say of a store's blocks, beside their tokens."""

    scope: Salt = b""  # if not empty, they are announced only to a watcher with the same
    lora_name: Annotated[str, Meta(max_length=1024)] | None = None
    kind: Text | None = None
    sliding_window: Id | None = None


class Store(Message, frozen=True):
    attachment: Id
    boot: Id | None  # None: planned under this session's daemon
    hashes: Hashes
    block_ids: BlockIds
    parent: Hash | None = None
    salt: Salt = b""
    tokens: Annotated[list[int], Meta(max_length=MAX_STORE_TOKENS)] | None = None
    fence: IpcHandle | None = None
    chained: bool = True  # whether a block is useless without those before it
    # Of `turns` ranks with the same bytes, this one copies every `turns`th block from `turn` on.
    turn: Id = 0
    turns: Annotated[int, Meta(ge=1, le=1 << 16)] = 1
    extra_keys: ExtraKeys | None = None  # with `tokens`: one for each block
    about: About = About()
    tenant: Tenant = b""
    page_ids: PageIds = b""  # in place of `block_ids`, if a block has several pages
    deadline: float | None = None  # on the daemon's clock; a copy that ends later is discarded


class Watch(Message, frozen=True):
    """Answered when there are changes. The first, or a `fresh` one, starts with all there is."""

    namespace: Annotated[str, Meta(min_length=1, max_length=1024)]
    scope: Salt = b""
    fresh: bool = False


class Ping(Message, frozen=True):
    pass


class Status(Message, frozen=True):
    cluster: bool = False  # If so, the report has `nodes` alone, unless the daemon is too old.


class Pause(Message, frozen=True):
    paused: bool


class Purge(Message, frozen=True):
    """`namespace` is a name, or the start of exactly one. None purges everything."""

    namespace: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None


class Erase(Message, frozen=True):
    """A purge that an older daemon would misread. It has at most one of the first three fields."""

    namespace: Name | None = None
    model: Name | None = None
    tenant: Tenant | None = None
    cluster: bool = False


class Prompt(Struct, frozen=True):
    model: Name
    tokens: TokenIds
    cache_salt: Annotated[str, Meta(max_length=MAX_CACHE_SALT)] | None = None


class Locate(Message, frozen=True):
    prompt: Prompt


class Prefetch(Message, frozen=True):
    prompt: Prompt


class Retain(Message, frozen=True):
    prompt: Prompt
    seconds: Seconds  # 0 ends the retention


class Drain(Message, frozen=True):
    seconds: Seconds


class Warm(Message, frozen=True):
    seconds: Seconds


class Measure(Message, frozen=True):
    peer: Annotated[str, Meta(max_length=300)]
    nbytes: Annotated[int, Meta(ge=1, le=1 << 38)]


class Welcome(Message, frozen=True):
    version: int
    wants_tokens: bool = False  # in stores, for KV events
    clock: float | None = None  # the daemon's monotonic clock, as it answered


class Done(Message, frozen=True, omit_defaults=True):
    clock: float | None = None  # as in `Welcome`, and only in the reply to a ping


class Goodbye(Message, frozen=True):
    """The daemon's last word on a control socket, under id 0: this client's copies have ended."""


class Refused(Message, frozen=True):
    code: str
    message: str


class Found(Message, frozen=True):
    tokens: int
    arriving: int  # entries of the hit that are still on their way from another tier
    reason: str  # why the hit is not longer; "" if it covers the request
    lease: float  # seconds until the pins expire
    peer_tokens: int = 0  # of `tokens`
    peer: str = ""
    disk_tokens: int = 0
    wants_tokens: bool = False
    # What the groups without a window could restore on their own, if that is more than `tokens`.
    shared_tokens: int = 0
    shared_store_tokens: int = 0  # of `tokens`
    seconds: float = 0.0  # that the daemon took to answer
    clock: float | None = None  # as in `Welcome`


class Issued(Message, frozen=True):
    refusal: str  # "" if the ticket is good
    lease: float
    is_streamed: bool = False  # a decoder was named, and the daemon reaches it


class Stored(Message, frozen=True):
    """Of the blocks given: copied now, there or on their way already, and left out for `reason`."""

    stored: int
    present: int
    dropped: int
    reason: str = ""


class Changes(Message, frozen=True):
    events: list[Change]
    more: bool  # whether the next watch will be answered soon


class Purged(Message, frozen=True):
    entries: int


class Report(Message, frozen=True):
    status: dict[str, Any]


LifelineRequest = Hello | Attach
Notice = Describe | Finish | Loaded | Unretain  # They need no reply. Older daemons are not told.
Request = (
    Lookup
    | Finish
    | Loaded
    | Pull
    | Issue
    | Extend
    | Decline
    | Load
    | Store
    | Renew
    | Release
    | CannotAttach
    | Detach
    | Describe
    | Ping
    | Status
    | Watch
    | Pause
    | Purge
    | Erase
    | Locate
    | Prefetch
    | Retain
    | Unretain
    | Drain
    | Warm
    | Measure
)
Reply = Welcome | Goodbye | Done | Refused | Found | Issued | Stored | Changes | Purged | Report
