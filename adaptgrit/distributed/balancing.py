"""Divides work into shares of about equal cost, such as one for each rank."""

import heapq
from collections.abc import Sequence


def balance(costs: Sequence[int], num_shares: int) -> list[list[int]]:
    """Split items into `num_shares` shares of about equal total cost, and return each share's item indices.

    Greedy: items are taken from the costliest down, and each goes to the share with the lowest total so far.
    """
    loads = [(0, share) for share in range(num_shares)]
    shares: list[list[int]] = [[] for _ in loads]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, share = loads[0]
        heapq.heapreplace(loads, (load + costs[index], share))
        shares[share].append(index)
    return shares
