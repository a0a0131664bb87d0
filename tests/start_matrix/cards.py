"""The GPUs of the matrix, by what vLLM asks about them."""

from dataclasses import dataclass

GIB = 1 << 30


@dataclass(frozen=True)
class Card:
    """The fields have the names of torch's device properties, which this stands in for."""

    generation: str
    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    shared_memory_per_block_optin: int
    is_integrated: bool = False

    @property
    def arch(self) -> str:
        return f"sm_{self.major}{self.minor}"


AMPERE = Card("Ampere", "NVIDIA A100-SXM4-80GB", 8, 0, 80 * GIB, 108, 163 * 1024)
HOPPER = Card("Hopper", "NVIDIA H100 80GB HBM3", 9, 0, 80 * GIB, 132, 227 * 1024)
BLACKWELL = Card("Blackwell", "NVIDIA B200", 10, 0, 180 * GIB, 148, 227 * 1024)

CARDS = {card.arch: card for card in (AMPERE, HOPPER, BLACKWELL)}
