"""The cards that can be simulated."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    """Stands in for the result of `torch.cuda.get_device_properties`, and so has its field names."""

    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    # In kHz and bits. transformers chooses how to run experts by the bandwidth.
    memory_clock_rate: int
    memory_bus_width: int

    @property
    def capability(self):
        return self.major, self.minor

    @property
    def is_ampere_or_later(self):
        """Whether it has bf16 arithmetic and FlashAttention."""
        return self.major >= 8


CARDS = {
    "t4": Card("Simulated T4", 7, 5, 15 * 2**30, 40, 5_001_000, 256),
    "l4": Card("Simulated L4", 8, 9, 22 * 2**30, 58, 6_251_000, 192),
}
