"""Small values between ranks, as JSON."""

import json
from typing import Any

import torch
import torch.distributed as dist


def gather_json(value: Any, group: Any) -> list[Any]:
    """torch's own gathering of objects would unpickle what the network sends."""
    own = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    longest = torch.tensor(len(own))
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    texts = torch.full((dist.get_world_size(group), int(longest)), ord(" "), dtype=torch.uint8)
    dist.all_gather(list(texts), torch.cat([own, texts[0, len(own) :]]), group)
    return [json.loads(text.numpy().tobytes()) for text in texts]
