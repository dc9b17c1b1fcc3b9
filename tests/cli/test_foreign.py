"""Other trainers' command lines, on files in their own layouts."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer

import adaptgrit
from adaptgrit.cli.parser import parse, translate
from adaptgrit.config.foreign.rules import RULES
from tests.support import tiny
from tests.support.ranks import steps_of
from tests.support.reference import PlainObjective, load_stock

EXCHANGES = [[turn["content"] for turn in row["messages"][:2]] for row in tiny.chat_rows(9)]


@pytest.fixture
def train(cli, llama, tmp_path, monkeypatch):
    """Runs a command line, and then the native one that it prints. Returns the settings and the messages."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        status, _, errors = cli("train", "--model_name_or_path", llama, "--output_dir", "run", *shlex.split(line))
        assert status == 0, errors
        status, _, again = cli("train", *shlex.split(re.search("own flags: (.*)", errors)[1]), output_dir="again")
        assert (status, "own flags" in again) == (0, False)
        assert steps_of(Path("again"))[-1]["loss"] == steps_of(Path("run"))[-1]["loss"]
        return yaml.safe_load(Path("run/config.yaml").read_text()), errors

    return run


def assert_settings(settings, **expected):
    assert {name: settings[name] for name in expected} == expected


def assert_needless(errors, names):
    assert sorted(re.findall(r"(?m)^--(\w+) is not needed", errors)) == sorted(names.split())


def test_a_transformers_command(train):
    tiny.write_jsonl(Path("chats.jsonl"), tiny.chat_rows(9))
    Path("ds.json").write_text(
        '{"zero_optimization": {"stage": 3}, "optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}'
    )
    settings, errors = train("""--train_data chats.jsonl --eval_data chats.jsonl --num_train_epochs 2 --max_steps -1
        --per_device_train_batch_size 2 --gradient_accumulation_steps 2 --per_device_eval_batch_size 4
        --save_strategy epoch --eval_strategy epoch --warmup_steps 2 --bf16 True --fp16 False --tf32 True
        --gradient_checkpointing --group_by_length --dataloader_drop_last --resume_from_checkpoint True
        --save_only_model --save_safetensors False --attn_implementation flash_attention_2 --ddp_backend nccl
        --fsdp "full_shard auto_wrap" --fsdp_transformer_layer_cls_to_wrap NoSuchLayer --deepspeed ds.json
        --optim paged_adamw_32bit --report_to none""")
    assert_settings(settings, batch_size=4, dtype="bf16", tf32=True, parallel="shard", optim="paged_adamw_32bit")
    shares = [line["learning_rate"] / settings["learning_rate"] for line in steps_of(Path("run"))]
    assert shares == pytest.approx([0, 0.5, 1, 0.5])
    assert sorted(path.name for path in Path("run").glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]
    assert re.findall(r"Held out, at step (\d)", errors) == ["0", "2", "4"]
    assert "names no adapter" in errors
    assert_needless(
        errors,
        """per_device_eval_batch_size gradient_checkpointing group_by_length save_only_model save_safetensors
        attn_implementation ddp_backend fsdp_transformer_layer_cls_to_wrap deepspeed""",
    )


def test_a_gritlm_command_without_a_factor_is_told_of_the_balance():
    words = {"normalized": [], "chat_template": "gritlm"}
    assert "--loss_gen_factor 1" in "".join(translate(words)[1])
    assert "balanced" not in "".join(translate(words | {"loss_gen_factor": "1"})[1])


def test_a_gritlm_command(train):
    Path("data").mkdir()
    pairs = [
        {key: [["", text] for text in row[key]] for key in ("pos", "neg")} | {"query": ["why a leaf: ", row["query"]]}
        for row in tiny.pair_rows(9)
    ]
    tiny.write_jsonl(Path("data/embedding.jsonl"), pairs)
    tiny.write_jsonl(Path("data/generative.jsonl"), [{"text": turns} for turns in EXCHANGES])
    settings, errors = train("""--train_data data --mode unified --max_steps 2 --per_device_train_batch_size 2
        --gradient_accumulation_steps 3 --per_device_generative_bs 2 --normalized --negatives_cross_device --no_gen_gas
        --no_emb_gas --split_emb --use_unique_indices --loss_gen_type token --loss_gen_factor 0.05 --lora --qlora
        --max_example_num_per_dataset 7 --attn cc --chat_template gritlm --merge_and_save""")
    assert_settings(settings, batch_size=6, generative_batch_size=2, bits=4, attn="cccc", source_max_rows=[7])
    assert_needless(errors, "normalized negatives_cross_device no_gen_gas no_emb_gas split_emb use_unique_indices lora")
    prompts = json.loads(Path("run/merged/config_sentence_transformers.json").read_text())["prompts"]
    assert prompts == {"query": "<|user|>\nwhy a leaf\n<|embed|>\n", "document": "<|embed|>\n"}
    chat = AutoTokenizer.from_pretrained("run/merged").apply_chat_template(
        [{"role": "user", "content": "a"}], tokenize=False, add_generation_prompt=True
    )
    assert chat == "<s><|user|>\na\n<|assistant|>\n"


def test_the_token_loss_is_summed_over_tokens_and_divided_by_conversations(flags):
    rows, plain = tiny.chat_rows(), PlainObjective(load_stock(flags["model"]), flags["model"])
    replies = [[turn["content"] + "<|im_end|>" for turn in row["messages"][1::2]] for row in rows]
    num_tokens = sum(len(plain.tokenizer.encode(text, add_special_tokens=False)) for texts in replies for text in texts)
    (line,) = steps_of(
        adaptgrit.train(**flags | {"train_data": rows, "max_steps": 1}, loss_gen_type="token").output_dir
    )
    loss = plain.loss_gen(rows) * num_tokens / len(rows)
    assert line["loss_gen"] == pytest.approx(loss.item(), rel=1e-5)


def test_a_pissa_command(train):
    Path("math.json").write_text(json.dumps([{"query": q, "response": r, "type": "x"} for q, r in EXCHANGES]))
    settings, errors = train("""--data_path math.json --dataset_split "train[:5]" --dataset_field query response
        --init_lora_weights pissa_niter_4 --full_finetune False --lora_rank 4
        --target_modules q_proj,v_proj --model_max_length 64 --merge_and_save True
        --bits 4 --quant_type nf4 --double_quant True --per_device_train_batch_size 1 --gradient_accumulation_steps 4
        --weight_decay 0. --lr_scheduler_type cosine --save_strategy no""")
    assert_settings(
        settings, init="pissa", lora_r=4, target_modules=["q_proj", "v_proj"], generative_max_len=64, bits=4
    )
    assert_needless(errors, "quant_type double_quant")
    assert "5 conversations" in errors
    assert "names no adapter" not in errors
    assert Path("run/merged/model.safetensors").exists()


def test_an_alpaca_command(train):
    Path("alpaca.json").write_text(json.dumps([{"instruction": q, "input": "", "output": r} for q, r in EXCHANGES]))
    settings, errors = train("""--data_path alpaca.json --per_device_train_batch_size 4 --evaluation_strategy no
        --eval_steps 5 --save_strategy steps --save_steps 2000 --fsdp full_shard auto_wrap --optim adamw_hf""")
    assert_settings(settings, batch_size=4, eval_steps=None, optim="adamw_torch", init="lora")
    assert "names no adapter, so it trains LoRA" in errors


def test_a_trl_command(train):
    tiny.write_jsonl(Path("rows.jsonl"), [{"body": " ".join(turns), "label": "pos"} for turns in EXCHANGES])
    settings, errors = (
        train("""--dataset_name rows.jsonl --dataset_text_field body --max_length 8 --packing --load_in_4bit
        --neftune_noise_alpha 5 --use_peft --lora_r 4 --lora_target_modules all-linear --dtype float32""")
    )
    assert_settings(settings, generative_max_len=8, bits=4, neftune_noise_alpha=5, target_modules=[], text_field="body")
    assert_needless(errors, "packing use_peft")


def test_the_batch_counts_every_process(monkeypatch):
    words = [
        "train",
        "--per_device_train_batch_size",
        "2",
        "--gradient_accumulation_steps",
        "3",
        "--per_device_generative_bs",
        "1",
    ]
    values, _ = translate(parse([*words, "--num_processes", "4"])[1])
    assert (values["batch_size"], values["generative_batch_size"]) == (24, 12)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "16")
    assert translate(parse(words)[1])[0]["batch_size"] == 96


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--full_finetune True", "trains adapters only"),
        ("--normalized False", "always normalised"),
        ("--negatives_cross_device False", "span the whole batch"),
        ("--bits 4 --quant_type fp4", "always NF4"),
        ("--config quickstart --quant_type fp4", "always NF4"),
        ("""--deepspeed '{"optimizer": {"type": "Lamb"}}'""", "its optimizer"),
        ("--qlora --double_quant False", "always NF4"),
        ("--bf16 --fp16", "--fp16 means --dtype fp16, but that is bf16"),
        ("--batch_size 3 --per_device_train_batch_size 2", "means --batch_size 2"),
        ("--init_weights loftq", "Use true or gaussian or pissa"),
        ("--resume_from_checkpoint elsewhere/checkpoint-5", "--init_from"),
        ("--optim adafactor", "one of auto"),
        ("--dataset_split test", "goes with --data_path"),
        ("""--deepspeed '{"optimizer": {"params": {"lr": 3e-5}}}'""", "its optimizer has values of its own"),
    ],
)
def test_what_would_change_the_result_is_refused(line, cause, refusal, flags):
    assert cause in refusal("train", *shlex.split(line), **flags)


def test_the_manual_lists_every_flag_and_the_help_shows_none(capsys):
    manual = (Path(__file__).parents[2] / "docs" / "flags.md").read_text()
    assert [flag for flag in RULES if not re.search(rf"--{flag}\b", manual)] == []
    with pytest.raises(SystemExit):
        parse(["train", "--help"])
    assert not set(re.findall(r"--(\w+)", capsys.readouterr().out)) & set(RULES)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "--data_path d --sub_task a:10 b --dataset_split train",
            {"train_data": ["d/a/train.json[:10]", "d/b/train.json"]},
        ),
        ("--dataset_name o/n --eval_strategy steps --eos_token x", {"eval_data": ["o/n@test"], "eval_steps": "500"}),
        ("--init_weights gaussian", {"init": "gaussian"}),
        ("--init_weights True", {"init": "lora"}),
        ("--max_seq_length 8", {"generative_max_len": "8"}),
        ("--normalized --passage_max_len 128", {"generative_max_len": "128"}),
        ("--config quickstart --max_steps -1 --dtype auto --bf16", {"max_steps": "none", "dtype": "bf16"}),
        (
            """--deepspeed '{"scheduler": {"type": "WarmupLR"}, "gradient_clipping": 0.5}'""",
            {"lr_scheduler_type": "constant_with_warmup", "max_grad_norm": 0.5},
        ),
    ],
)
def test_what_their_scripts_imply(line, expected):
    assert_settings(translate(parse(["train", *shlex.split(line)])[1])[0], **expected)


def test_the_text_column_beats_alpacas_and_gives_way_to_messages(llama):
    rows = [{"instruction": "a", "output": "b", "text": "c"}, tiny.chat_rows()[0] | {"text": "d"}]
    (source,) = adaptgrit.data(model=llama, train_data=rows, text_field="text")["sources"]
    assert source["layouts"] == {"--text_field": 1, "messages": 1}


def test_plan_keeps_its_device_beside_another_trainers_flags(cli, llama):
    status, output, _ = cli(
        "plan", "--json", model=llama, device="cuda", max_memory="8GiB", per_device_train_batch_size=2
    )
    assert (status, json.loads(output)["device"]) == (0, "cuda")
