"""Divides work evenly, between ranks or between lanes."""

import heapq
from collections.abc import Sequence


def balance(costs: Sequence[int], num_shares: int) -> list[list[int]]:
    """Each share's items, by number. The costliest goes first, each to the share that has least so far."""
    loads = [(0, number) for number in range(num_shares)]
    shares: list[list[int]] = [[] for _ in loads]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, number = loads[0]
        heapq.heapreplace(loads, (load + costs[index], number))
        shares[number].append(index)
    return shares
