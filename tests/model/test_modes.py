"""Embedding and generating change nothing that is shared: no config, no generation config and no random state."""

import pytest
import torch

from adaptgrit.dataset.tokens import pack
from adaptgrit.model.generation import continue_prompts, generate_steps
from adaptgrit.model.reference_outputs import encode_reference_texts
from tests.support.reference import start_run

SAMPLING = {"do_sample": True, "temperature": 5.0, "max_new_tokens": 6}


@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom", "opt"])
def test_shared_state_is_the_same_in_the_middle_of_every_call(family, model_of, flags):
    run = start_run(**flags | {"model": model_of(family)})
    model, lm, seen = run.model, run.model.lm, []

    def shared_state():
        return lm.config.to_dict(), lm.config._attn_implementation, lm.generation_config.to_dict()

    before, random_state = shared_state(), torch.get_rng_state()
    lm.get_input_embeddings().register_forward_hook(
        lambda *_: seen.append(shared_state() == before and torch.equal(torch.get_rng_state(), random_state))
    )
    with torch.no_grad():
        model(pack(encode_reference_texts(run.base.tokenizer), "cpu"), "embed")
    replies = [continue_prompts(model, [[5, 6, 7], [8]], SAMPLING, seed) for seed in (1, 1, 2)]
    assert replies[0] == replies[1] != replies[2]
    assert seen == [True] * (1 + 3 * 6)


def test_a_packed_model_embeds_the_same_in_the_middle_of_a_reply(flags):
    run = start_run(**flags)
    batch, during = pack(encode_reference_texts(run.base.tokenizer), "cpu"), []
    with torch.no_grad():
        expected = run.model(batch, "embed")
    for _ in generate_steps(run.model, [[5, 6, 7]], SAMPLING, 1):
        with torch.no_grad():
            during.append(run.model.packs_sequences and torch.equal(run.model(batch, "embed"), expected))
    assert during == [True] * 6
