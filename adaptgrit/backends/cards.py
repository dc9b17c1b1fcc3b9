"""NVIDIA's published peak rates of common GPUs, for MFU and for roofline estimates."""

import re
from typing import NamedTuple


class Card(NamedTuple):
    # Dense 16-bit FLOPs a second on the tensor cores, with fp32 accumulation.
    flops: float
    # Bytes a second to and from device memory.
    bandwidth: float


# By a pattern for the device's name.
CARDS = {
    r"\bT4$": Card(65e12, 320e9),
    r"\bL4$": Card(121e12, 300e9),
    r"\bA10$": Card(125e12, 600e9),
    r"\bL40S$": Card(362e12, 864e9),
    r"RTX 3090$": Card(71e12, 936e9),
    r"RTX 4090$": Card(165e12, 1008e9),
    r"\bA100\b.*40GB": Card(312e12, 1555e9),
    r"\bA100\b.*80GB": Card(312e12, 1935e9),
    r"\bH100 PCIe": Card(756e12, 2000e9),
    r"\bH100 80GB HBM3$": Card(989e12, 3350e9),
    r"\bH200$": Card(989e12, 4800e9),
}


def find_card(device_name: str) -> Card | None:
    """Return the rates of the GPU of this name. A MIG slice has only a share of them, and so is not known."""
    found = (card for pattern, card in CARDS.items() if re.search(pattern, device_name))
    return None if "MIG" in device_name else next(found, None)
