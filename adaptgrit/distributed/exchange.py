"""Exchanges small Python values between ranks, as JSON."""

import json
from typing import Any

import torch
import torch.distributed as dist


def gather_json(value: Any, group: Any) -> list[Any]:
    """All-gather a JSON-serialisable value, and return every rank's in rank order.

    torch's `all_gather_object` is avoided because it would unpickle data from the network.
    """
    local = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    longest = torch.tensor(len(local))
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    texts = torch.full((dist.get_world_size(group), int(longest)), ord(" "), dtype=torch.uint8)
    dist.all_gather(list(texts), torch.cat([local, texts[0, len(local) :]]), group)
    return [json.loads(text.numpy().tobytes()) for text in texts]
