"""The attention that the peers are given for packed rows, against stock attention on each row alone."""

import torch
from transformers import AutoModelForCausalLM

from adaptgrit.kernels.attention import per_sequence
from benchmarks.speed import peers
from benchmarks.speed.work import PACKED_FLASH


def test_packed_rows_have_the_logits_that_they_have_alone(llama, monkeypatch):
    monkeypatch.setattr(peers, "flash", per_sequence)
    rows = [torch.arange(3, 10), torch.arange(20, 24)]
    stock, packed = (
        AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32, attn_implementation=name)
        for name in ("eager", PACKED_FLASH)
    )
    positions = torch.cat([torch.arange(len(row)) for row in rows])
    found = packed(torch.cat(rows)[None], position_ids=positions[None], use_cache=False).logits
    torch.testing.assert_close(found, torch.cat([stock(row[None]).logits for row in rows], 1))
