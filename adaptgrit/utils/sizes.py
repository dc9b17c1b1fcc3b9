"""Parses and formats human-readable byte sizes, such as 24GiB."""

import math
import re
from decimal import Decimal

MIB = 2**20
GIB = 2**30


def parse_size(text: str) -> int | None:
    """Return the bytes in a size such as "24GiB", or None if invalid. GiB and G are powers of 1024, GB of 1000."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([kmgt])(ib|b|i|)", text.strip().lower())
    if not match:
        return None
    num_bytes = float(match[1]) * (1000 if match[3] == "b" else 1024) ** ("kmgt".index(match[2]) + 1)
    return int(num_bytes) if math.isfinite(num_bytes) else None


def format_size(num_bytes: float) -> str:
    if num_bytes >= 10**12 * GIB:
        # Use Decimal, because an absurd flag value can give more bytes than a float can hold.
        return f"{Decimal(num_bytes) / GIB:.2e} GiB"
    return f"{num_bytes / GIB:,.2f} GiB" if num_bytes >= GIB / 10 else f"{num_bytes / MIB:.1f} MiB"
