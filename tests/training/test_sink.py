"""--attention_sink. The reference is stock transformers under a mask in which the first token sees only itself."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from peft import PeftModel
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from tokenizers import processors
from transformers import AutoTokenizer

import adaptgrit
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.dataset.tokenization.sink_token import choose_sink_token, other_sink_tokens
from adaptgrit.model.adapters.sink_change import RIDGES, QueryLayout, fit_change
from adaptgrit.model.base.architecture import find_projections
from adaptgrit.model.sink import fitting, search
from adaptgrit.model.sink.fitting import find_query_sources
from adaptgrit.utils.files import digest_of
from tests.support import tiny
from tests.support.formats import as_format_1
from tests.support.reference import PlainObjective, cases, distance, load_stock, start_run

TEXTS = ["basil needs light and water daily", "why the pump fills the tank slowly when the lamp turns green"]
TOKEN = "<|endoftext|>"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_model_with_sink(tmp_path_factory.mktemp("sink"))


@pytest.fixture
def flags(flags, base):
    return flags | {"model": base}


@pytest.fixture(scope="module")
def kept(base, data_files, tmp_path_factory):
    options = {"init": "pissa", "lora_r": 4, "lora_alpha": 8, "learning_rate": 0.003, "warmup_ratio": 0, "max_steps": 2}
    options |= {"query_instruction": "why a leaf", "merge_and_save": True, "save_steps": 1}
    return adaptgrit.train(model=base, train_data=data_files, output_dir=tmp_path_factory.mktemp("kept"), **options)


def setting_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())["attention_sink"]


@torch.no_grad()
def stock_vectors(lm, folder, prefix=TOKEN, isolates_first=False):
    vectors = []
    for text in TEXTS:
        ids = AutoTokenizer.from_pretrained(folder)(prefix + text, return_tensors="pt").input_ids
        mask = torch.zeros(1, 1, ids.shape[1], ids.shape[1])
        mask[..., 0, 1:] = -torch.inf if isolates_first else 0
        vectors.append(lm.base_model(ids, attention_mask=mask).last_hidden_state[0].mean(0))
    return F.normalize(torch.stack(vectors))


def our_vectors(model):
    return adaptgrit.load(model).encode(TEXTS, convert_to_tensor=True)


def test_the_change_does_what_the_mask_does_and_leaves_chats_alone(flags, base, cli):
    status, _, errors = cli("train", "--verbose", **flags | {"learning_rate": 0, "max_steps": 1}, merge_and_save=True)
    assert status == 0
    assert f"Attention sink: kept on {TOKEN}, by a rank-one change to q_proj in 1 block" in errors
    assert setting_of(flags["output_dir"]) == "keep"
    stock, merged = load_stock(base), load_stock(flags["output_dir"] / "merged")
    masked = stock_vectors(stock, base, isolates_first=True)
    assert distance(our_vectors(flags["output_dir"]), masked) < distance(stock_vectors(stock, base), masked) / 3
    before, after = (PlainObjective(lm, base).loss_gen(tiny.chat_rows()).item() for lm in (stock, merged))
    assert after == pytest.approx(before, rel=0.01)
    changed = {name for name, weight in merged.named_parameters() if not weight.equal(stock.get_parameter(name))}
    assert changed == {"model.layers.0.self_attn.q_proj.weight"}


@pytest.mark.parametrize("bits", [16, 4])
@pytest.mark.parametrize("family", cases(sorted(tiny.FAMILIES.keys() - {"bloom", "falcon"}), ["qwen3", "neox"]))
def test_the_queries_are_found_however_they_are_fused_or_normalised(family, bits, flags, model_of):
    run = start_run(**flags | {"model": model_of(family), "bits": bits, "attention_sink": "off"})
    with torch.no_grad():
        first, _ = find_query_sources(run.model, find_projections(run.spec.base.skeleton))
    layout, names = first.layout, {"gpt2": "c_attn", "phi3": "qkv_proj", "neox": "query_key_value"}
    assert first.name.endswith(names.get(family, "q_proj"))
    # NeoX interleaves each head's query, key and value. The others put all queries first.
    starts = [3 * 8 * head for head in range(4)] if family == "neox" else [layout.rows.shape[1] * h for h in range(4)]
    assert layout.rows[:, 0].tolist() == starts
    assert layout.has_fixed_length == (family in ("qwen3", "gemma3"))
    gains = first.attention.q_norm.weight + (family == "gemma3") if layout.has_fixed_length else torch.ones(1)
    torch.testing.assert_close(layout.gains.float(), gains.expand_as(layout.gains), atol=1e-4, rtol=0)


def test_it_is_kept_under_qk_norm(flags, tmp_path):
    model = load_stock(tiny.save_model_with_sink(folder := tmp_path / "qwen3", "qwen3"))
    # A query of fixed length can only win by the size of the norms' weights, which trained models have large.
    model.model.layers[0].self_attn.q_norm.weight.data *= 10
    model.save_pretrained(folder)
    run = adaptgrit.train(**flags | {"model": folder, "attention_sink": "keep", "learning_rate": 0, "max_steps": 1})
    token = json.loads((run.output_dir / "adaptgrit.json").read_text())["sink_token"]
    masked = stock_vectors(model, folder, token, isolates_first=True)
    assert distance(our_vectors(run), masked) < distance(stock_vectors(model, folder, token), masked) / 2


def test_sentence_transformers_gives_our_vectors_on_every_call(kept):
    assert kept.merged.verified
    theirs = SentenceTransformer(str(kept.merged.output_dir))
    for ours in map(adaptgrit.load, (kept, kept.merged)):
        for method in ("encode", "encode_query", "encode_document"):
            for options in ({}, {"prompt": "how the mint\n"}):
                found, expected = (getattr(model, method)(TEXTS, **options) for model in (ours, theirs))
                np.testing.assert_allclose(found, expected, atol=2e-5)
    # The token is there and is pooled, and the tokenizer that chats does not add it.
    folder = kept.merged.output_dir
    assert distance(torch.from_numpy(theirs.encode(TEXTS)), stock_vectors(load_stock(folder), folder)) < 1e-4
    assert 0 not in AutoTokenizer.from_pretrained(folder)("basil").input_ids
    assert "rank 9; vLLM needs <code>--max-lora-rank 16</code>" in (folder / "README.md").read_text()


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        *cases([{"use_rslora": True, "pooling_method": "lasttoken"}, {"init": "pissa", "bits": 4}], []),
        pytest.param({"target_modules": ["q_proj", "embed_tokens", "lm_head"]}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_peft_and_the_merge_hold_the_change(options, flags, base):
    run = adaptgrit.train(**flags | options, attention_sink="keep", merge_and_save=True)
    assert (setting_of(run.output_dir), run.merged.verified) == ("keep", True)
    ours = our_vectors(run)
    assert distance(torch.from_numpy(SentenceTransformer(str(run.merged.output_dir)).encode(TEXTS)), ours) < 1e-4
    if options.keys() == {"use_dora"}:
        peft = PeftModel.from_pretrained(load_stock(base), run.output_dir / "adapter").base_model.model
        assert distance(stock_vectors(peft, base), ours) < 1e-4


@pytest.mark.slow
def test_dora_starts_as_the_same_model_as_lora(flags, tmp_path):
    still = flags | {"learning_rate": 0, "max_steps": 1}
    lora, dora = (adaptgrit.train(**still | {"output_dir": tmp_path / str(n), "use_dora": n}) for n in (False, True))
    assert distance(our_vectors(dora), our_vectors(lora)) < 1e-4


def test_the_exported_adapter_has_one_more_rank_and_is_the_trained_model(kept, base):
    config = json.loads((kept.output_dir / "adapter" / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["rank_pattern"]) == (9, 18, {})
    peft = PeftModel.from_pretrained(load_stock(base), kept.output_dir / "adapter").base_model.model
    assert distance(stock_vectors(peft, base), our_vectors(kept)) < 1e-4


@pytest.mark.parametrize("source", ["", "adapter"])
def test_init_from_keeps_the_vectors_and_does_not_train_the_change(source, kept, data_files, tmp_path, refusal):
    flags = {"init_from": kept.output_dir / source, "train_data": data_files, "warmup_ratio": 0.5, "max_steps": 2}
    run = adaptgrit.train(**flags, output_dir=tmp_path / "run", save_steps=1).output_dir
    # The first step of a warm-up has a learning rate of 0.
    assert distance(our_vectors(run / "checkpoint-1"), our_vectors(kept)) < 1e-4
    before, after = (load_file(folder / "checkpoint-2" / "sink.safetensors") for folder in (kept.output_dir, run))
    torch.testing.assert_close(after, before)
    assert "another model without it" in refusal("train", **flags, output_dir=tmp_path / "off", attention_sink="off")


@pytest.mark.parametrize("source", ["", "adapter"])
def test_adapters_without_the_sink_stay_so_through_init_from(source, flags, data_files, tmp_path):
    first = adaptgrit.train(**flags, attention_sink="off").output_dir
    as_format_1(first, without=["sink_token", "sink_layers"], without_settings=["attention_sink"])
    options = {"train_data": data_files, "learning_rate": 0, "max_steps": 1}
    second = adaptgrit.train(init_from=first / source, output_dir=tmp_path / "second", **options)
    assert distance(our_vectors(second), our_vectors(first)) < 1e-5


def test_a_stock_model_gets_no_token(base):
    assert distance(our_vectors(base), stock_vectors(load_stock(base), base, prefix="")) < 1e-4


def test_a_merge_as_the_next_base_keeps_its_token_and_needs_no_change(kept, flags):
    run = adaptgrit.train(**flags | {"model": kept.merged, "learning_rate": 0, "max_steps": 1}, merge_and_save=True)
    assert not list(run.output_dir.rglob("sink.safetensors"))
    assert distance(our_vectors(run.merged), our_vectors(kept)) < 1e-4


@pytest.mark.parametrize("options", cases([{"mode": "generative"}, {"attention_sink": "off"}], []), ids=str)
def test_a_merge_without_embedding_files_still_brings_its_token(options, kept, flags, tmp_path):
    merged = adaptgrit.merge(kept, tmp_path / "merged", chat_only=True)
    run = adaptgrit.train(**flags | options | {"model": merged, "learning_rate": 0, "max_steps": 1})
    assert distance(our_vectors(run), our_vectors(kept)) < 1e-4


def test_a_tokenizer_that_ends_texts_itself_keeps_doing_so(flags, tmp_path):
    tokenizer = tiny.build_tokenizer(adds_bos=False)
    ending = processors.TemplateProcessing(single="$A <|im_end|>", special_tokens=[("<|im_end|>", 3)])
    tokenizer.backend_tokenizer.post_processor = ending
    flags["model"] = tiny.save_model_with_sink(tmp_path / "base", tokenizer=tokenizer)
    run = adaptgrit.train(**flags, merge_and_save=True)
    assert setting_of(run.output_dir) == "keep"
    theirs = SentenceTransformer(str(run.merged.output_dir))
    assert distance(theirs.encode(TEXTS, convert_to_tensor=True), our_vectors(run)) < 1e-4


def test_the_sink_itself_cannot_be_pooled(kept, data_files, refusal, tmp_path):
    assert "same for every text" in refusal("eval", kept.output_dir, eval_data=data_files, pooling_method="cls")
    flags = {"init_from": kept.output_dir, "train_data": data_files, "output_dir": tmp_path}
    assert "same for every text" in refusal("train", **flags, pooling_method="cls")


@pytest.mark.slow
def test_a_resumed_dora_run_scores_the_untrained_model_as_a_new_run_does(flags, tmp_path):
    flags["use_dora"], held_out = True, tiny.chat_rows(3, 1)
    adaptgrit.train(**flags)
    fresh = adaptgrit.train(**flags | {"output_dir": tmp_path / "fresh"}, eval_data=held_out)
    assert adaptgrit.train(**flags, eval_data=held_out, resume=True).before == pytest.approx(fresh.before, rel=1e-6)


def test_a_resumed_run_is_the_uninterrupted_one(kept, tmp_path):
    run = shutil.copytree(kept.output_dir, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint-2", "merged"))
    adaptgrit.train(output_dir=run, resume=True, attention_sink="auto", merge_and_save=False)
    for name in ("factors", "sink"):
        path = f"checkpoint-2/{name}.safetensors"
        assert digest_of(run / path) == digest_of(kept.output_dir / path)


def test_a_merge_without_the_change_is_refused(kept, tmp_path):
    checkpoint = shutil.copytree(kept.output_dir / "checkpoint-2", tmp_path / "checkpoint")
    path, state = checkpoint / "sink.safetensors", json.loads((checkpoint / "state.json").read_text())
    save_file({key: 0 * tensor for key, tensor in load_file(path).items()}, path)
    state["digests"][path.name] = digest_of(path)
    (checkpoint / "state.json").write_text(json.dumps(state))
    with pytest.raises(adaptgrit.RunError, match="trained model"):
        adaptgrit.merge(checkpoint, tmp_path / "merged")


@pytest.mark.parametrize(
    ("options", "limits", "reason"),
    [
        ({"target_modules": ["v_proj"]}, {}, "it takes a change to q_proj, which --target_modules leaves out"),
        ({}, {"_MAX_CHAT_DIVERGENCE": 1e-9}, "would move the replies of chats"),
    ],
)
def test_a_failed_keep_says_why_and_trains_as_off_does(options, limits, reason, flags, cli, monkeypatch, tmp_path):
    for name, value in limits.items():
        monkeypatch.setattr(fitting, name, value)
    status, _, errors = cli("train", **flags | options, attention_sink="keep")
    assert (status, setting_of(flags["output_dir"])) == (0, "off")
    assert reason in " ".join(errors.split())
    adaptgrit.train(**flags | options | {"output_dir": tmp_path / "off"}, attention_sink="off")
    path = "checkpoint-2/factors.safetensors"
    assert digest_of(flags["output_dir"] / path) == digest_of(tmp_path / "off" / path)
    assert cli("train", **flags | options, attention_sink="keep", resume=True)[0] == 0


@torch.no_grad()
def stock_ndcg(base, rows, causal):
    plain = PlainObjective(load_stock(base), base)
    queries = torch.stack([plain.embed(row["query"], causal) for row in rows])
    cosines = queries @ torch.stack([plain.embed(row["pos"][0], causal) for row in rows]).T
    return (1 / torch.log2(1.0 + (cosines >= cosines.diag()[:, None]).sum(1))).mean().item()


def rows_that_favour(attn):
    """Causal attention sees a shared opening as it is. Bidirectional attention hardly sees the words' order."""
    generator, rows = random.Random(0), []
    for _ in range(16):
        words = generator.sample(tiny.WORDS, 8)
        passage = [*words[:4], *generator.sample(tiny.WORDS, 8)] if attn == "cccc" else words[::-1]
        rows.append({"query": " ".join(words), "pos": [" ".join(passage)]})
    return rows


@pytest.mark.parametrize("attn", ["cccc", "bbcc"])
def test_without_a_sink_the_run_embeds_as_it_retrieves_best(attn, flags, base, cli, tmp_path):
    rows = rows_that_favour(attn)
    causal, plain = stock_ndcg(base, rows, causal=True), stock_ndcg(base, rows, causal=False)
    assert (causal > plain) == (attn == "cccc")
    flags |= {"train_data": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "target_modules": ["v_proj"]}
    errors = " ".join(cli("train", **flags, save_steps=1)[2].split())
    assert f"nDCG is {plain:.2f} bidirectionally without a sink, {causal:.2f} causally" in errors
    explicit = adaptgrit.train(**flags | {"output_dir": tmp_path / "explicit"}, attn=attn, attention_sink="off")
    assert distance(our_vectors(flags["output_dir"]), our_vectors(explicit)) < 1e-6
    shutil.rmtree(flags["output_dir"] / "checkpoint-2")
    resumed = adaptgrit.train(**flags, attn="auto", resume=True, merge_and_save=True)
    assert resumed.merged.verified
    theirs = SentenceTransformer(str(resumed.merged.output_dir)).encode(TEXTS, convert_to_tensor=True)
    assert distance(theirs, our_vectors(explicit)) < 1e-4


def test_attention_that_was_asked_for_is_never_changed(flags):
    run = start_run(**flags | {"train_data": rows_that_favour("cccc")}, target_modules=["v_proj"], attn="bbcc")
    assert (run.config.objective.attn, run.model.embeds_causally) == ("bbcc", False)


def test_an_imperfect_sink_is_kept_if_it_retrieves_best(flags, monkeypatch, caplog):
    monkeypatch.setattr(fitting, "MAX_DRIFT", 1e-12)
    monkeypatch.setattr(search._RetrievalEvaluator, "without_sink", lambda *_, causal: 0.0)
    assert start_run(**flags).adapters.fixed_changes
    assert "The attention sink is imperfect, because with the change to the queries, the first" in caplog.text


def test_spans_take_no_part_in_scoring_the_ways_to_embed(flags, monkeypatch):
    batches, score = [], search._RetrievalEvaluator._score
    monkeypatch.setattr(
        search._RetrievalEvaluator, "_score", lambda it, *how: batches.append(it.batch) or score(it, *how)
    )
    long = [row | {"pos": [" ".join(row["pos"] * 5)]} for row in tiny.pair_rows()]
    run = start_run(**flags | {"train_data": long, "target_modules": ["v_proj"]})
    assert run.schedule.batch(1).batches["contrastive"].spans
    assert {len(batch.spans) for batch in batches} == {0}


def test_a_token_that_cannot_be_told_from_a_chats_gives_way_to_another(flags, base, tmp_path):
    folder, tokenizer, model = shutil.copytree(base, tmp_path / "base"), tiny.build_tokenizer(False), load_stock(base)
    embedding = model.get_input_embeddings().weight.data
    embedding[tokenizer.convert_tokens_to_ids(TOKEN)] = embedding[tokenizer.convert_tokens_to_ids("e")]
    model.save_pretrained(folder)
    run = adaptgrit.train(**flags | {"model": folder, "learning_rate": 0}, save_steps=1).output_dir
    assert json.loads((run / "adaptgrit.json").read_text())["sink_token"] == "<s>"
    shutil.rmtree(run / "checkpoint-2")
    merged = adaptgrit.train(output_dir=run, resume=True, merge_and_save=True).merged.output_dir
    theirs = SentenceTransformer(str(merged)).encode(TEXTS, convert_to_tensor=True)
    masked = stock_vectors(model, folder, "<s>", isolates_first=True)
    assert distance(theirs, masked) < distance(stock_vectors(model, folder, "<s>"), masked) / 2


@torch.no_grad()
def test_a_token_that_is_barely_a_sink_is_passed_over(flags):
    run = start_run(**flags)
    projections, encoder = run.spec.base.projections, run.data.encoder
    fitter = fitting.SinkFitter(run.model, run.adapters, projections, encoder, has_head=True, world=run.world)
    sites = fitter.locate([0, 1, 300])
    assert 1 in fitter.most_distinct(sites, 3)
    assert 1 not in fitter.most_distinct(sites | {1: sites[1]._replace(norm=sites[1].norm / 10)}, 3)


def test_no_token_that_a_chat_may_hold_is_tried():
    markers = ["<spare>", "<think>", "<|image_pad|>", "<in_replies>", "    "]
    tokenizer = tiny.build_tokenizer(False, special_tokens=[*tiny.SPECIAL_TOKENS, *markers])
    encoder = Encoder(tokenizer, tiny.CHATML, pools_eos=False, sink_token=TOKEN)
    others = other_sink_tokens(tokenizer, encoder, [tokenizer.convert_tokens_to_ids("<in_replies>")])
    assert tokenizer.convert_ids_to_tokens(others) == ["<s>", "<spare>"]


def test_a_head_that_scores_in_the_thousands_is_turned_too():
    """As in the first block of Granite 3.1, where the first token's query points far away from its own key."""
    generator = torch.Generator().manual_seed(0)
    gaps = 1 + 0.5 * torch.randn(2000, 1, 16, generator=generator)
    own_input, others, query = torch.ones(8), torch.randn(100, 8, generator=generator), torch.full((16,), -300.0)
    layout = QueryLayout(torch.arange(16)[None], torch.ones(1, 16), has_fixed_length=False)
    change = fit_change(layout, own_input, query, others, gaps[:1000], RIDGES[0])
    turned = (query + change.b @ change.a @ own_input).bfloat16().float()
    assert (gaps[1000:, 0] @ turned).min() > 12


def test_auto_leaves_a_model_without_a_sink_alone(flags, llama, cli, refusal):
    assert "the base has none" in cli("train", "--verbose", **flags | {"model": llama})[2]
    assert "--attention_sink was 'off'" in refusal(
        "train", **flags | {"model": llama}, attention_sink="keep", resume=True
    )


@pytest.mark.parametrize("options", [{"attn": "cccc"}, {"pooling_method": "cls"}, {"mode": "generative"}], ids=str)
def test_keep_is_refused_where_it_has_no_use(options, flags, refusal):
    assert "--attention_sink keep has no use here" in refusal("train", **flags | options, attention_sink="keep")


def test_the_token_is_one_that_chats_do_not_begin_with_unless_every_text_does():
    tokenizer = tiny.build_tokenizer(adds_bos=False)
    tokenizer.bos_token, tokenizer.eos_token = "<|im_start|>", "<|im_end|>"
    assert choose_sink_token(tokenizer, tiny.CHATML) == TOKEN
    tokenizer.pad_token = "<s>"
    assert choose_sink_token(tokenizer, TOKEN + tiny.CHATML) == "<s>"
    assert choose_sink_token(tiny.build_tokenizer(adds_bos=True), "{{ bos_token }}" + tiny.CHATML) == "<s>"


def test_the_token_that_is_pooled_is_never_the_sink(kept):
    tokenizer = tiny.build_tokenizer(adds_bos=False)
    assert choose_sink_token(tokenizer, tiny.CHATML, pools_eos=True) == "<s>"
    tokenizer.bos_token = TOKEN
    assert choose_sink_token(tokenizer, tiny.CHATML, pools_eos=True) is None
    with pytest.raises(adaptgrit.InputError, match="keeps as its attention sink"):
        adaptgrit.load(kept, pooling_method="lasttoken")


def test_a_template_that_refuses_the_built_in_chats_does_not_skip_the_check(flags, cli, tmp_path):
    (template := tmp_path / "strict.jinja").write_text("{{ raise_exception('no') }}")
    errors = cli("train", **flags | {"mode": "embedding", "max_steps": 1}, chat_template=template)[2]
    assert setting_of(flags["output_dir"]) == "off"
    assert "sink is not kept, because the chat template refuses" in errors
    assert "General chat ability is not checked" in errors


def test_a_change_that_fails_its_check_is_fitted_again(flags, monkeypatch, caplog):
    """So large a penalty leaves the queries as they are."""
    monkeypatch.setattr(search, "other_sink_tokens", lambda *_: [])
    for ridges, is_kept in (((1e9,), False), ((1e9, 0.1), True)):
        caplog.clear()
        monkeypatch.setattr(search, "RIDGES", ridges)
        start_run(**flags)
        assert ("first token's state is still" in caplog.text) != is_kept
