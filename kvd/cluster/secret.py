"""Keys from the cluster's secret. Every daemon derives the same ones."""

import hashlib
import hmac
import logging
from pathlib import Path
from typing import Any, NamedTuple

import zmq
from zmq.utils import z85

from ..errors import StartError

SIGNATURE_BYTES = 16
_ADVISED_BYTES = 16
log = logging.getLogger(__name__)


class Secret(NamedTuple):
    listener: bytes
    caller: bytes
    signer: bytes

    @classmethod
    def read(cls, path: Path) -> "Secret":
        fix = (
            f"make one with `head -c 32 /dev/urandom | base64 > {path}` and give every node a copy"
        )
        try:
            text = path.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").strip()
        except OSError as error:
            raise StartError(
                f"cannot read the secret file {path} ({error.strerror}); {fix}"
            ) from None
        if not text:
            raise StartError(f"the secret file {path} is empty; {fix}")
        if len(text) < _ADVISED_BYTES:
            log.warning("the cluster secret is short enough to guess; %s", fix)
        keys = (
            hashlib.blake2b(text, digest_size=32, person=f"kvd {role}".encode())
            for role in cls._fields
        )
        return cls(*(z85.encode(key.digest()) for key in keys))

    def __repr__(self) -> str:
        return "Secret()"

    def secure_caller(self, socket: zmq.Socket[Any]) -> None:
        socket.curve_serverkey = zmq.curve_public(self.listener)
        socket.curve_publickey = zmq.curve_public(self.caller)
        socket.curve_secretkey = self.caller

    def secure_listener(self, socket: zmq.Socket[Any]) -> None:
        socket.curve_secretkey = self.listener
        socket.curve_server = True
        socket.zap_domain = b"kvd"
        socket.set(zmq.ZAP_ENFORCE_DOMAIN, 1)

    def admits(self, credentials: list[bytes]) -> bool:
        return credentials == [b"CURVE", z85.decode(zmq.curve_public(self.caller))]

    def sign(self, data: bytes) -> bytes:
        return hmac.digest(self.signer, data, "sha256")[:SIGNATURE_BYTES]


def read_secrets(path: Path) -> list[Secret]:
    """The one that a daemon listens with, and during a rotation a second that it may also call with."""
    second = path.with_name(f"{path.name}.second")
    return [Secret.read(path), *([Secret.read(second)] if second.exists() else [])]
