"""Derives the cluster's keys from its shared secret.

Every daemon derives the same three keys, so no keys are exchanged. Two are the CURVE private keys
of the two ends of a control connection, and the third signs records in the directory. Daemons of
different releases must derive the same keys, so the derivation cannot change.
"""

import codecs
import hashlib
import hmac
import logging
from pathlib import Path
from typing import Any, NamedTuple

import zmq
from zmq.utils import z85

from kvd.config.errors import StartError

SIGNATURE_BYTES = 16
_MIN_ADVISED_BYTES = 16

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
            content = path.read_bytes()
        except OSError as error:
            raise StartError(
                f"cannot read the secret file {path} ({error.strerror}); {fix}"
            ) from None
        # Copies of the file must give the same keys, whichever editor saved them.
        text = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").strip()
        if not text:
            raise StartError(f"the secret file {path} is empty; {fix}")
        if len(text) < _MIN_ADVISED_BYTES:
            log.warning("the cluster secret is short enough to guess; %s", fix)
        return cls(
            listener=_derive_key(text, b"kvd listener"),
            caller=_derive_key(text, b"kvd caller"),
            signer=_derive_key(text, b"kvd signer"),
        )

    def __repr__(self) -> str:
        """Keep the keys out of logs and tracebacks."""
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
        """Tell whether the mechanism and key in a ZAP request come from this secret."""
        return credentials == [b"CURVE", z85.decode(zmq.curve_public(self.caller))]

    def sign(self, data: bytes) -> bytes:
        return hmac.digest(self.signer, data, "sha256")[:SIGNATURE_BYTES]


def read_secrets(path: Path) -> list[Secret]:
    """Read the secret, and during a rotation also the one in `PATH.second`.

    The daemon listens with the first, and may call peers with either.
    """
    secrets = [Secret.read(path)]
    second = path.with_name(f"{path.name}.second")
    if second.exists():
        secrets.append(Secret.read(second))
    return secrets


def _derive_key(secret: bytes, purpose: bytes) -> bytes:
    digest = hashlib.blake2b(secret, digest_size=32, person=purpose).digest()
    key: bytes = z85.encode(digest)
    return key
