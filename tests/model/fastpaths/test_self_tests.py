"""Fast paths that disagree are turned off, and models that cannot be exact are refused."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from adaptgrit.dataset.tokens import Tokens, pack
from adaptgrit.kernels import attention as kernels
from adaptgrit.model import attention, grit
from adaptgrit.model.grit import GritModel
from adaptgrit.model.reference_outputs import encode_reference_texts
from tests.support import tiny
from tests.support.reference import distance, start_run


def losses_of(folder):
    return [line["loss"] for line in tiny.read_jsonl(folder / "metrics.jsonl")]


@pytest.mark.parametrize(
    ("owner", "name", "wrong", "notice"),
    [
        (kernels, "_attend", lambda query, *_: query, "runs on padded batches"),
        (kernels, "_attend", lambda *_: 1 / 0, "division by zero"),
        (GritModel, "head", lambda self, hidden: 1.1 * self.lm.lm_head(hidden), "computes full logits"),
    ],
)
def test_a_wrong_fast_path_is_turned_off_with_its_reason(owner, name, wrong, notice, cli, flags, tmp_path, monkeypatch):
    assert "warning" not in cli("train", **flags)[2]
    monkeypatch.setattr(owner, name, wrong)
    assert notice in cli("train", **flags | {"output_dir": tmp_path / "plain"})[2]
    assert losses_of(tmp_path / "plain") == pytest.approx(losses_of(flags["output_dir"]), rel=1e-4)


def test_a_slight_leak_between_packed_texts_is_found_in_bf16(flags, monkeypatch, caplog):
    def leaking(query, key, value, sees, scale):
        return kernels.per_sequence(query, key, value + 0.1 * value.roll(1, 0), sees, scale)

    monkeypatch.setattr(grit, "per_sequence", leaking)
    assert not start_run(**flags, dtype="bf16").model.packs_sequences
    assert "packed, its outputs are off by" in caplog.text


def test_a_window_that_only_the_mask_holds_turns_packing_off(flags, tmp_path, monkeypatch, caplog):
    base = tiny.save_model(tmp_path / "base", "mistral", sliding_window=100)

    def without_window(*arguments, sliding_window=None, **options):
        return attention.attend(*arguments, **options)

    monkeypatch.setitem(attention.AttentionInterface._global_mapping, attention.PACKED_ATTENTION, without_window)
    assert not start_run(**flags | {"model": base}).model.packs_sequences
    assert "does not pass its sliding window" in caplog.text


def test_an_encoder_is_refused_by_its_config_or_else_by_its_outputs(refusal, model_of, flags, monkeypatch):
    assert "(bert) is an encoder" in refusal("plan", model=model_of("bert"))
    monkeypatch.setattr("adaptgrit.model.base.pretrained.MODEL_FOR_MASKED_LM_MAPPING", ())
    assert "BertLMHeadModel is not causal" in refusal("train", **flags | {"model": model_of("bert")})


def test_a_model_that_is_always_causal_must_embed_causally(cli, refusal, model_of, flags):
    flags |= {"model": model_of("gpt_neo")}
    assert "GPTNeoForCausalLM cannot attend in both directions" in refusal("train", **flags)
    assert cli("train", **flags, attn="cccc", merge_and_save=True)[0] == 0


def test_an_adapter_that_would_never_run_is_refused(refusal, flags, tmp_path):
    base = tiny.save_model(tmp_path / "base", "bloom", pretraining_tp=2, slow_but_exact=True)
    assert "never calls transformer.h.0." in refusal("train", **flags | {"model": base})


def test_longrope_keeps_long_sequences_apart(flags, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    sizes = {"original_max_position_embeddings": 32, "max_position_embeddings": 256}
    model = start_run(
        **flags | {"model": tiny.save_model(tmp_path / "base", "phi3", rope_parameters=rope, **sizes)}
    ).model
    texts = [Tokens.masked_from(list(range(5, 5 + length)), 0) for length in (10, 40, 12)]
    assert model.split(texts, 1000) == [[1], [2, 0]]
    assert distance(model(pack(texts, "cpu"), "embed")[0], model(pack(texts[:1], "cpu"), "embed")[0]) > 1e-3


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_two_threads_can_embed_and_score_at_once(family, model_of, flags):
    run = start_run(**flags | {"model": model_of(family)})
    batch = pack(encode_reference_texts(run.base.tokenizer), "cpu")

    @torch.no_grad()
    def compute(task):
        return run.model(batch, task)

    tasks = ["embed", "lm_loss"] * 40
    expected = {task: compute(task) for task in tasks[:2]}
    with ThreadPoolExecutor(2) as pool:
        assert all(
            torch.equal(found, expected[task]) for task, found in zip(tasks, pool.map(compute, tasks), strict=True)
        )
