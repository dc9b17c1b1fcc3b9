"""Replies, against stock transformers on the merged folder."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoTokenizer

import adaptgrit
from adaptgrit.model.generation import continue_prompts
from tests.support import tiny
from tests.support.reference import cases, load_stock, start_run

MESSAGES = [{"role": "system", "content": "basil"}, {"role": "user", "content": "why the lamp turns green"}]


def stock_reply(folder, prompt, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if isinstance(prompt, str):
        inputs = tokenizer(prompt, return_tensors="pt")
    else:
        inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    ids = load_stock(folder).generate(inputs["input_ids"], max_new_tokens=20, do_sample=False, **options)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.fixture(scope="module")
def model(trained):
    return adaptgrit.load(trained)


@pytest.mark.sampled
@pytest.mark.parametrize("family", cases(tiny.FAMILIES | tiny.RECENT_FAMILIES, keep=["mistral", "bloom"]))
def test_greedy_replies_equal_stock_transformers(family, model_of, flags):
    run = adaptgrit.train(**flags | {"model": model_of(family)}, bits=4, merge_and_save=True)
    expected = stock_reply(run.merged.output_dir, MESSAGES, repetition_penalty=20.0)
    assert expected != stock_reply(model_of(family), MESSAGES, repetition_penalty=20.0)
    for folder in (run, run.merged):
        assert adaptgrit.load(folder).generate(MESSAGES, max_new_tokens=20, repetition_penalty=20.0) == expected


def test_the_command_streams_the_same_reply(trained, cli):
    options = {"prompt": MESSAGES[1]["content"], "max_new_tokens": 20}
    assert cli("generate", trained, **options, system="basil")[1] == stock_reply(trained / "merged", MESSAGES) + "\n"
    assert cli("generate", trained, "--raw", **options)[1] == stock_reply(trained / "merged", options["prompt"]) + "\n"


def test_sampling_follows_its_seed_and_streams_whole_characters(model):
    options = {"max_new_tokens": 60, "temperature": 3.0, "top_k": 0}
    replies = [model.generate("water", seed=seed, **options) for seed in (1, 1, 2)]
    assert replies[0] == replies[1] != replies[2]
    pieces = list(model.generate("water", seed=1, stream=True, **options))
    assert len(pieces) > 5
    assert "".join(pieces) == replies[0]


def test_a_stream_may_be_left_or_read_beside_other_work(model):
    expected, stream = model.encode("water"), model.generate("water", stream=True, max_new_tokens=30)
    next(stream)
    np.testing.assert_array_equal(model.encode("water"), expected)
    stream.close()
    np.testing.assert_array_equal(model.encode("water"), expected)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_two_threads_embed_and_answer_at_once(family, model_of):
    model = adaptgrit.load(model_of(family))
    jobs = {
        lambda: model.encode(["why the lamp turns green", "water"]).tolist(): 150,
        lambda: model.generate("water", max_new_tokens=8, repetition_penalty=2.0): 15,
    }
    expected = [[job()] * count for job, count in jobs.items()]
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(lambda job: [job() for _ in range(jobs[job])], jobs)) == expected


def test_the_context_bounds_prompt_and_reply(model_of, refusal):
    assert "the model takes 128" in refusal("generate", model_of("gpt2"), prompt="water " * 200)
    assert adaptgrit.generate(model_of("gpt2"), "water " * 100, max_new_tokens=500, raw=True) is not None


@pytest.mark.parametrize("num_prompts", [1, 2])
def test_the_head_is_not_copied_for_each_prompt(num_prompts, flags):
    """torch multiplies a sliced input by `bmm`, whose CPU kernel copies the expanded weight."""
    batched = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.bmm.default:
                batched.append(args[1].shape[-1])
            return func(*args, **kwargs or {})

    model = start_run(**flags, dtype="bf16").model
    with Watch():
        continue_prompts(model, [[5, 6, 7], [8, 9]][:num_prompts], {"do_sample": False, "max_new_tokens": 2})
    assert tiny.VOCAB_SIZE not in batched
