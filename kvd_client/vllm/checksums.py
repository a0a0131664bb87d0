"""The checksums of weights are common to all shims."""

from ..pytorch.checksums import Checksum, checksum_of, of_whole_model

__all__ = ["Checksum", "checksum_of", "of_whole_model"]
