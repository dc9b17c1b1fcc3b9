"""A step's losses and raw gradients against computations that share no code with it."""

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from transformers import BitsAndBytesConfig

from adaptgrit.kernels import activations as tiling
from adaptgrit.kernels import cross_entropy as language
from adaptgrit.objectives import contrastive_loss as contrastive
from adaptgrit.objectives.runner import MicrobatchPlan
from tests.support import tiny
from tests.support.reference import (
    PlainModel,
    cases,
    compute_gradients,
    distance,
    disturb_adapters,
    gradients_of,
    load_stock,
    start_run,
)

EXACT = 1e-5
PADDED_FAMILIES = {"bloom", "falcon"}
FUSED = {"gpt2": [], "opt": ["QKV"], "bloom": [], "neox": ["RoPE"], "falcon": ["RoPE"]}
FUSED |= {
    "mixtral": ["RMSNorm", "RoPE", "QKV"],
    "cohere": ["gated MLP", "QKV"],
    "phi3": ["gated MLP", "RMSNorm", "RoPE"],
}
# One sequence a pass, a few, and all at once; replayed, partly kept and kept; and each way of recomputing.
PLANS = [
    MicrobatchPlan(1),
    MicrobatchPlan(60, kept_tokens=130),
    MicrobatchPlan(10_000),
    MicrobatchPlan(60, "blocks", 10_000, plain_blocks=1),
    MicrobatchPlan(60, "offload", 130),
    MicrobatchPlan(10_000, "offload", tile_tokens=48),
]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiling, "TILE_TOKENS", 16)
    monkeypatch.setattr(contrastive, "SCORES_PER_TILE", 50)


def step_and_reference(flags, base=None):
    run = start_run(**flags)
    disturb_adapters(run)
    return run, PlainModel(base or load_stock(flags["model"]), flags["model"], run)


def assert_step_equals(run, plain, loss_emb, loss_gen, factor=1.0):
    expected = plain.gradients((loss_emb or 0) + factor * (loss_gen or 0))
    for fit in PLANS:
        run.memory.plans = {"contrastive": fit, "sft": fit}
        found = compute_gradients(run, run.schedule.batch(1))
        for ours, theirs in zip(found, (loss_emb, loss_gen), strict=True):
            assert ours == (None if theirs is None else pytest.approx(theirs.item(), rel=EXACT))
        assert distance(gradients_of(run), expected) < EXACT


@pytest.mark.parametrize("attn", cases(["bbcc", "cccc"], keep=["bbcc"]))
@pytest.mark.parametrize("family", [*tiny.FAMILIES, "opt", "cohere", "granite"])
def test_every_family_equals_plain_peft(family, attn, model_of, flags):
    run, plain = step_and_reference(flags | {"model": model_of(family), "attn": attn, "lora_alpha": 6})
    assert run.model.packs_sequences == (family not in PADDED_FAMILIES)
    assert run.model.uses_chunked_loss
    assert set(run.model.fused) == {"adapters", *FUSED.get(family, ["gated MLP", "RMSNorm", "RoPE", "QKV"])}
    assert_step_equals(
        run, plain, plain.loss_emb(tiny.pair_rows(), causal=attn == "cccc"), plain.loss_gen(tiny.chat_rows())
    )


@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom"])
def test_language_gradient_alone_is_exact(family, model_of, flags, monkeypatch):
    """In a unified step the far larger contrastive gradient could hide an error in this one."""
    monkeypatch.setattr(language, "LOGITS_PER_CHUNK", 3 * tiny.VOCAB_SIZE)
    run, plain = step_and_reference(flags | {"model": model_of(family), "mode": "generative", "loss_gen_factor": 0.25})
    assert_step_equals(run, plain, None, plain.loss_gen(tiny.chat_rows()), factor=0.25)


@pytest.mark.parametrize("family", cases(tiny.FAMILIES, keep=["llama", "gpt2"]))
def test_four_bits_equal_stock_qlora(family, flags, monkeypatch, tmp_path):
    folder = tiny.save_model(tmp_path / family, family, **tiny.in_whole_blocks(family))
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.float32,
    )
    with monkeypatch.context() as patch:
        # Stock transformers quantises no subclass of Linear.
        patch.setattr("transformers.models.falcon.modeling_falcon.FalconLinear", torch.nn.Linear)
        base = load_stock(folder, quantization_config=nf4, device_map="cpu")
    # Nor does it quantise fused experts.
    for matrix in (matrix for stack in base.parameters() if stack.ndim == 3 for matrix in stack.data):
        matrix.copy_(dequantize_4bit(*quantize_4bit(matrix, compress_statistics=True, quant_type="nf4")))
    run, plain = step_and_reference(flags | {"model": folder, "bits": 4}, base)
    assert_step_equals(run, plain, plain.loss_emb(tiny.pair_rows()), plain.loss_gen(tiny.chat_rows()))


@pytest.mark.parametrize("instructed", [False, True])
@pytest.mark.parametrize("pooling", ["mean", "weightedmean", "lasttoken", "cls"])
def test_poolings_and_instructions(pooling, instructed, flags):
    instructions = {"query_instruction": "why the", "passage_instruction": "a leaf"} if instructed else {}
    run, plain = step_and_reference(flags | instructions | {"mode": "embedding", "pooling_method": pooling})
    assert_step_equals(run, plain, plain.loss_emb(tiny.pair_rows(), pooling=pooling, **instructions), None)


def test_shared_passages_count_once_and_known_positives_are_masked(flags):
    rows = tiny.pair_rows()
    rows[1]["pos"] = rows[0]["pos"]
    rows[2]["neg"] = rows[0]["pos"]
    rows[4]["query"] = rows[3]["query"]
    run, plain = step_and_reference(flags | {"train_data": rows})
    batch = run.schedule.batch(1).batches["contrastive"]
    assert (len(batch.passages), len(batch.masked)) == (10, 2)
    assert_step_equals(run, plain, plain.loss_emb(rows), None)


def test_loss_emb_equals_sentence_transformers(flags):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    transformer = Transformer(
        str(flags["model"]), processor_kwargs={"pad_token": "<|endoftext|>", "chat_template": None}
    )
    encoder = SentenceTransformer(modules=[transformer, Pooling(32, "mean")], device="cpu")
    rows = tiny.pair_rows()
    columns = [[row["query"] for row in rows], *([row[name][0] for row in rows] for name in ("pos", "neg"))]
    expected = MultipleNegativesRankingLoss(encoder, scale=20)([encoder.preprocess(texts) for texts in columns], None)

    run = start_run(**flags, mode="embedding", attn="cccc")
    assert compute_gradients(run, run.schedule.batch(1))[0] == pytest.approx(expected.item(), rel=EXACT)


@pytest.mark.parametrize("layout", ["messages", "prompt/completion", "text"])
def test_loss_gen_equals_trl(layout, flags, tmp_path):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(flags["model"])
    # TRL marks replies with generation tags. Nothing follows the end-of-turn token here, as TRL would train on it.
    tokenizer.chat_template = (
        "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' }}{% if m['role'] == 'assistant' %}"
        "{% generation %}{{ m['content'] + '<|im_end|>' }}{% endgeneration %}"
        "{% else %}{{ m['content'] + '<|im_end|>' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )
    (tmp_path / "chat.jinja").write_text(tokenizer.chat_template)
    rows = {
        "messages": tiny.chat_rows(),
        "prompt/completion": [{"prompt": row["query"], "completion": " " + row["pos"][0]} for row in tiny.pair_rows()],
        "text": [{"text": row["pos"][0]} for row in tiny.pair_rows()],
    }[layout]
    options = SFTConfig(
        tmp_path / "trl", use_cpu=True, bf16=False, assistant_only_loss=layout == "messages", report_to=[]
    )
    dataset = Dataset.from_list(rows)
    trainer = SFTTrainer(load_stock(flags["model"]), options, train_dataset=dataset, processing_class=tokenizer)
    expected = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))

    run = start_run(**flags | {"train_data": rows, "chat_template": tmp_path / "chat.jinja"}, batch_size=len(rows))
    assert compute_gradients(run, run.schedule.batch(1))[1] == pytest.approx(expected.item(), rel=EXACT)


def test_replay_sees_the_dropout_of_the_first_pass(flags):
    run = start_run(**flags, mode="embedding", lora_dropout=0.5, micro_batch_tokens=60)
    disturb_adapters(run)
    vectors = {}

    def record(module, inputs, output):
        vectors.setdefault(tuple(inputs[0].ids.tolist()), []).append(output.detach())

    run.model.register_forward_hook(record)
    losses = [compute_gradients(run, run.schedule.batch(1))[0]]
    replayed = [passes for passes in vectors.values() if len(passes) == 2]
    assert len(replayed) == len(vectors) - 1 > 1
    assert all(torch.equal(*passes) for passes in replayed)
    losses.append(compute_gradients(run, run.schedule.batch(2))[0])
    assert losses[0] != pytest.approx(losses[1], rel=1e-3), "dropout did not run"


def test_a_step_holds_no_padding_and_no_full_logits(flags, monkeypatch):
    monkeypatch.setattr(language, "LOGITS_PER_CHUNK", 4 * tiny.VOCAB_SIZE)
    monkeypatch.setattr(language, "_ENOUGH_ROWS", 1)
    run = start_run(**flags)
    plan, embedded, scored = run.schedule.batch(1), [], []
    run.model.lm.get_input_embeddings().register_forward_hook(lambda _, inputs, __: embedded.append(inputs[0].numel()))
    run.model.lm.get_output_embeddings().register_forward_hook(lambda _, inputs, __: scored.append(len(inputs[0])))
    compute_gradients(run, plan)
    assert sum(embedded) == plan.num_tokens
    assert max(scored) == 4
    assert sum(scored) == sum(tokens.mask.sum() for tokens in plan.batches["sft"].sequences)


@pytest.mark.parametrize("bits", [16, 4])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bf16", 0.08), ("fp16", 0.01)])
def test_half_precision_keeps_adapters_in_fp32(dtype, tolerance, bits, flags, tmp_path):
    gradients = []
    for name in ("fp32", dtype):
        run = start_run(**flags | {"output_dir": tmp_path / name, "dtype": name, "bits": bits, "temperature": 0.5})
        disturb_adapters(run)
        compute_gradients(run, run.schedule.batch(1))
        gradients.append(gradients_of(run))
    assert {parameter.dtype for parameter in run.adapters.parameters} == {torch.float32}
    assert {p.dtype for p in run.model.parameters() if not p.requires_grad} <= {run.model.dtype, torch.uint8}
    assert 0 < distance(gradients[1], gradients[0]) < tolerance


def test_fp16_overflow_repeats_the_step_with_a_lower_scale(flags, tmp_path):
    norms = []
    for scale in (2.0**30, 16.0):
        run = start_run(**flags | {"output_dir": tmp_path / str(scale), "dtype": "fp16"})
        run.scaler.scale = scale
        metrics = run.module.train_step(run.schedule.batch(1), 0.01)
        norms.append([metrics.grad_norm, metrics.grad_ratios["sft"]])
        assert run.scaler.scale < 2.0**20
    assert norms[0] == pytest.approx(norms[1], rel=0.01)


def test_a_forward_pass_that_overflows_leaves_the_scale_alone(flags):
    run = start_run(**flags, dtype="fp16")
    scale, values, passes = run.scaler.scale, run.optimizer.parameters.clone(), []
    run.model.register_forward_hook(lambda _, __, output: passes.append(1) or output * torch.nan)
    run.module.train_step(run.schedule.batch(1), 0.01)
    assert (run.scaler.scale, len(passes)) == (scale, 2)
    assert torch.equal(run.optimizer.parameters, values)
