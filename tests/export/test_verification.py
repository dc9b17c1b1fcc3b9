"""Faults are planted in a merge, and none may pass for verified."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import adaptgrit
from adaptgrit.export import merge, weights
from adaptgrit.utils.files import digest_of
from tests.support import tiny
from tests.support.reference import cases


@pytest.fixture(scope="module")
def run_of(tmp_path_factory, data_files):
    """Runs on a bf16 base, by rate and dtype. At 5e-4, all that they change is less than bf16's fixed tolerance."""
    base, runs = tiny.save_model(tmp_path_factory.mktemp("bf16"), "llama", dtype=torch.bfloat16), {}

    def train(rate, dtype="fp32"):
        if (rate, dtype) not in runs:
            options = {"max_steps": 3, "lora_r": 4, "warmup_ratio": 0, "query_instruction": "why a leaf"}
            folder = tmp_path_factory.mktemp("run")
            runs[rate, dtype] = adaptgrit.train(
                model=base, train_data=data_files, output_dir=folder, learning_rate=rate, dtype=dtype, **options
            ).output_dir
        return runs[rate, dtype]

    return train


# The share of its adapter that each layer gets.
FAULTS = {
    "no adapters": lambda name: 0.0,
    "first block missing": lambda name: float("layers.0." not in name),
    "last block missing": lambda name: float("layers.1." not in name),
    "wrong scale": lambda name: 2.0,
}
SLIGHT_FAULTS = {
    "one layer missing": lambda name: float("layers.1.self_attn.k_proj" not in name),
    "scale a tenth low": lambda name: 0.9,
}


def with_fault(run, fault, folder, is_old=True):
    """A copy of the checkpoint whose stored factors are wrong, under a digest that matches them.

    An old checkpoint has no record of each adapter's outputs, so only the whole model's can show the fault.
    """
    folder.mkdir()
    for path in (run / "checkpoint-3").iterdir():
        (folder / path.name).write_bytes(path.read_bytes())
    factors = load_file(run / "checkpoint-3" / "factors.safetensors")
    factors = {
        key: value * ((FAULTS | SLIGHT_FAULTS)[fault](key) if "lora_B" in key else 1) for key, value in factors.items()
    }
    save_file(factors, folder / "factors.safetensors")
    if is_old:
        outputs = load_file(run / "checkpoint-3" / "probes.safetensors")
        save_file({key: value for key, value in outputs.items() if key != "adapters"}, folder / "probes.safetensors")
    state = json.loads((folder / "state.json").read_text())
    state["digests"] = {name: digest_of(folder / name) for name in state["digests"]}
    (folder / "state.json").write_text(json.dumps(state))
    return folder


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_wrong_factors_are_never_verified(dtype, fault, run_of, cli, tmp_path):
    status, output, _ = cli("merge", with_fault(run_of(5e-4, dtype), fault, tmp_path / "x"), output_dir=tmp_path / "m")
    assert "Verified" not in output
    assert "Cannot tell" in output if status == 0 else not (tmp_path / "m").exists()
    # With no adapter there is nothing to round, so in fp32 nothing can explain the distance.
    assert status == 1 or (dtype, fault) != ("fp32", "no adapters")


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_wrong_factors_fail_where_the_change_is_clear(dtype, fault, run_of, tmp_path):
    with pytest.raises(adaptgrit.RunError, match="from the trained model's"):
        adaptgrit.merge(with_fault(run_of(1e-2, dtype), fault, tmp_path / "x"), tmp_path / "merged")


@pytest.mark.parametrize("fault", FAULTS | SLIGHT_FAULTS)
def test_wrong_factors_are_named_however_small_the_change(fault, run_of, tmp_path):
    checkpoint = with_fault(run_of(1e-5, "bf16"), fault, tmp_path / "x", is_old=False)
    with pytest.raises(adaptgrit.RunError, match=r"the stored adapter of model\.layers"):
        adaptgrit.merge(checkpoint, tmp_path / "merged")
    with pytest.raises(adaptgrit.RunError, match=r"the stored adapter of model\.layers"):
        adaptgrit.load(checkpoint)


@pytest.mark.parametrize("written", ["bf16", "fp32"])
@pytest.mark.parametrize("fault", FAULTS | SLIGHT_FAULTS)
def test_a_fault_in_the_merger_shows_in_the_weights_where_outputs_hide_it(
    fault, written, run_of, tmp_path, monkeypatch
):
    real = weights.WeightMerger._add_adapter

    def add_adapter(self, key, name, frozen, dtype, index=0):
        share = (FAULTS | SLIGHT_FAULTS)[fault](name)
        return torch.lerp(frozen.float(), real(self, key, name, frozen, torch.float32, index), share).to(dtype)

    run = run_of(5e-4, "bf16")
    monkeypatch.setattr(weights.WeightMerger, "_add_adapter", add_adapter)
    with pytest.raises(adaptgrit.RunError, match="base plus adapter"):
        adaptgrit.merge(run, tmp_path / "merged", dtype=written)


@pytest.mark.parametrize(
    ("dtype", "rate", "written", "verdict"),
    [
        ("fp32", 1e-2, "auto", "verified"),
        ("bf16", 1e-2, "auto", "verified"),
        ("fp32", 1e-5, "fp32", "verified"),
        ("fp32", 1e-5, "auto", "cannot tell"),
        ("bf16", 1e-5, "fp32", "verified"),
        ("bf16", 1e-5, "auto", "cannot tell"),
    ],
)
def test_a_right_merge_is_written_and_says_what_is_known(dtype, rate, written, verdict, run_of, cli, tmp_path):
    status, output, _ = cli("merge", run_of(rate, dtype), output_dir=tmp_path / "merged", dtype=written)
    assert status == 0
    assert output.splitlines()[1].lower().startswith(verdict)
    assert json.loads((tmp_path / "merged" / "adaptgrit_merge.json").read_text())["verdict"] == verdict


def spoiling(monkeypatch, spoil):
    """Calls `spoil` with the folder, once all that is verified has been written."""
    real = merge.write_embedding_files
    monkeypatch.setattr(merge, "write_embedding_files", lambda folder, *rest: (real(folder, *rest), spoil(folder))[0])


@pytest.mark.parametrize(
    ("name", "changes", "finding"),
    [
        ("1_Pooling/config.json", {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}, "lasttoken"),
        ("1_Pooling/config.json", {"include_prompt": True}, "pool_instruction"),
        ("1_Pooling/config.json", None, "cannot be read back"),
        ("config_sentence_transformers.json", {"prompts": {}}, "query_prompt"),
        ("sentence_bert_config.json", {"config_args": {}}, "cccc"),
        ("sentence_bert_config.json", {"max_seq_length": 7}, "passage_max_len"),
        ("sentence_bert_config.json", {"tokenizer_args": {"add_eos_token": True}}, "do not give the tokens"),
        ("config.json", {"rms_norm_eps": 0.1}, "from the trained model's"),
        ("config.json", {"tie_word_embeddings": False}, "does not find lm_head.weight"),
    ],
)
def test_a_wrong_file_beside_the_weights_fails(name, changes, finding, run_of, tmp_path, monkeypatch):
    def spoil(folder):
        path = folder / name
        path.write_text(json.dumps(json.loads(path.read_text()) | changes)) if changes else path.unlink()

    run = run_of(1e-2)
    spoiling(monkeypatch, spoil)
    with pytest.raises(adaptgrit.RunError, match=finding):
        adaptgrit.merge(run, tmp_path / "merged", dtype="fp32")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (
            lambda tensors: {key.removeprefix("model."): value for key, value in tensors.items()},
            "which the base does not",
        ),
        (
            lambda tensors: {key: value for key, value in tensors.items() if key != "model.norm.weight"},
            "lack the base's",
        ),
        (lambda tensors: tensors | {"model.norm.weight": tensors["model.norm.weight"][None]}, "has the shape"),
    ],
)
def test_other_keys_or_shapes_than_the_bases_fail(change, finding, run_of, tmp_path, monkeypatch):
    def spoil(folder):
        save_file(change(load_file(folder / "model.safetensors", backend="pread")), folder / "model.safetensors")

    run = run_of(1e-2)
    spoiling(monkeypatch, spoil)
    with pytest.raises(adaptgrit.RunError, match=finding):
        adaptgrit.merge(run, tmp_path / "merged")


def test_a_fault_in_our_own_loader_cannot_hide_itself(flags, tmp_path, monkeypatch):
    """Training then runs on other weights than the base's, and only another loader can see that in the merge."""
    from adaptgrit.model.base.weights import StoredWeights

    real = StoredWeights.tensors

    def tensors(self, *arguments):
        return ((name, tensor * (2 if name == "model.norm.weight" else 1)) for name, tensor in real(self, *arguments))

    monkeypatch.setattr(StoredWeights, "tensors", tensors)
    with pytest.raises(adaptgrit.RunError, match="from the trained model's"):
        adaptgrit.merge(adaptgrit.train(**flags), tmp_path / "merged")


@pytest.mark.parametrize("fault", cases(FAULTS, keep=["last block missing"]))
def test_no_rounding_of_a_mixture_of_experts_hides_wrong_factors(fault, flags, model_of, tmp_path):
    flags |= {"model": model_of("qwen3-moe"), "dtype": "bf16", "max_steps": 3, "learning_rate": 0.04}
    run = adaptgrit.train(**flags).output_dir
    with pytest.raises(adaptgrit.RunError, match="from the trained model's"):
        adaptgrit.merge(with_fault(run, fault, tmp_path / "faulty"), tmp_path / "merged")
