"""Numbers of bytes, as people write them."""

import re

MIB = 2**20
GIB = 2**30


def parse_size(text: str) -> int | None:
    """GiB and a bare G are powers of 1024, and GB of 1000. None if the text is no size."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([kmgt])(ib|b|i|)", text.strip().lower())
    if not match:
        return None
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** ("kmgt".index(match[2]) + 1))


def format_size(num_bytes: float) -> str:
    return f"{num_bytes / GIB:,.2f} GiB" if num_bytes >= GIB / 10 else f"{num_bytes / MIB:.1f} MiB"
