"""`train --system`, against stock transformers' `apply_chat_template`."""

import pytest
from transformers import AutoTokenizer

import adaptgrit
from adaptgrit.cli.parser import parse, translate
from adaptgrit.config.commands import LoadConfig, SamplingConfig
from adaptgrit.config.files import resolve_train_config
from adaptgrit.dataset import builtin
from adaptgrit.dataset.examples import Conversation
from adaptgrit.dataset.loading import locate_data
from adaptgrit.dataset.tokenization.chat import built_in_templates, with_default_system, with_terminator_replaced
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.export.gguf import modelfile
from adaptgrit.inference.model import prompt_tokens
from adaptgrit.inference.opening import open_model
from adaptgrit.model.base.weights import StoredWeights
from adaptgrit.runs.peft_adapter import as_trained
from adaptgrit.serving.chat import find_response_template
from adaptgrit.training.description import describe_run
from adaptgrit.training.parent import open_run_base
from adaptgrit.training.prepare import prepare_run
from adaptgrit.training.set_up import model_spec
from adaptgrit.utils.errors import InputError
from tests.dataset.support import assistant, encode_chat, encoder_for, system, template_text, user
from tests.dataset.tokenization.test_chat import TOOLS, VISION
from tests.support import tiny
from tests.support.reference import cases

TEXT = 'Say "it\'s" \\n, C:\\é\\u0041\r\n\t{{ 1 }} {% endif %} {# 水 #} 🌱'
TEMPLATES = {"default": tiny.CHATML, "tool_use": "{{ tools | tojson }}" + tiny.CHATML}
QUESTION = [user("why water")]


def render(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)


def prepared(**flags):
    config = resolve_train_config(None, {"output_dir": "unused", "dtype": "fp32"} | flags)
    return prepare_run(config, locate_data(config), open_run_base(config))


def exported_tokenizer(run):
    spec, weights = model_spec(run.config, run.base, run.parent, None), StoredWeights(run.base, run.base.skeleton)
    return as_trained(run.base.tokenizer, describe_run(run.config, spec, weights, run.data, run.parent))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), "llama", tiny.build_tokenizer(template=TEMPLATES))


@pytest.fixture(scope="module")
def run(base, data_files, tmp_path_factory):
    flags = {"model": base, "train_data": data_files[1], "max_steps": 1, "retention_weight": 0, "merge_and_save": True}
    return adaptgrit.train(**flags, system=TEXT, output_dir=tmp_path_factory.mktemp("system") / "run").output_dir


@pytest.mark.parametrize("folder", ["merged", "adapter"])
def test_an_export_has_the_message_unless_a_chat_has_its_own(folder, run, base):
    exported, stock = AutoTokenizer.from_pretrained(run / folder), AutoTokenizer.from_pretrained(base)
    for tools in (None, TOOLS):
        assert render(exported, QUESTION, tools=tools) == render(stock, [system(TEXT), *QUESTION], tools=tools)
        own = [system("basil"), *QUESTION]
        assert render(exported, own, tools=tools) == render(stock, own, tools=tools)


def test_inference_and_the_card_have_the_message(run, base):
    opened, stock = open_model(str(run), LoadConfig()), AutoTokenizer.from_pretrained(base)
    for given in (None, "basil"):
        ids = prompt_tokens(opened, "why water", SamplingConfig(system=given))
        assert stock.decode(ids) == render(stock, [system(given or TEXT), *QUESTION])
    assert "| Default system message | <code>Say " in (run / "merged" / "README.md").read_text()


def test_a_resume_keeps_the_message_and_refuses_another(run, refusal):
    assert resolve_train_config(None, {"output_dir": run, "resume": True}).data.system == TEXT
    assert "and is 'basil'" in refusal("train", "--resume", output_dir=run, system="basil")


@pytest.mark.parametrize(("flag", "folder"), [("init_from", ""), ("init_from", "adapter"), ("model", "merged")])
def test_a_later_run_keeps_replaces_or_drops_the_message(flag, folder, run, base, data_files):
    stock = AutoTokenizer.from_pretrained(base)
    for given, opening in ((None, [system(TEXT)]), ("basil", [system("basil")]), ("none", [])):
        later = prepared(**{flag: run / folder}, train_data=data_files[1], system=given, retention_weight=0)
        exported = exported_tokenizer(later)
        for tools in (None, TOOLS):
            assert render(exported, QUESTION, tools=tools) == render(stock, opening + QUESTION, tools=tools)
        assert ("Say" in str(exported.chat_template)) == (given is None)


@pytest.mark.parametrize("flags", [{"mode": "embedding"}, {"chat_template": "plain"}])
def test_the_message_outlasts_another_mode_or_template(flags, run, data_files):
    later = prepared(model=run / "merged", train_data=data_files, retention_weight=0, **flags)
    assert TEXT in render(exported_tokenizer(later), QUESTION)


def test_the_rows_get_the_message_and_the_general_chats_do_not(llama, data_files):
    def texts(run):
        decode, part = run.base.tokenizer.decode, run.data.train.parts[0]
        general = run.objectives["retention"].chats.sequences + builtin.check_chats(run.data.encoder, 2048)
        return decode(part.store.read(0).ids), [chat.ids.tolist() for chat in general]

    row, general = texts(prepared(model=llama, train_data=data_files[1]))
    found = texts(prepared(model=llama, train_data=data_files[1], system=TEXT))
    assert found == (f"<|im_start|>system\n{TEXT}<|im_end|>\n{row}", general)


@pytest.mark.parametrize("name", cases(sorted(built_in_templates().keys() - VISION), {"gemma", "qwen2_5"}))
def test_a_template_gives_the_message_as_if_the_chat_held_it(name):
    template = built_in_templates()[name].read_text(encoding="utf-8")
    tokenizer, plain = encoder_for(template)
    changed = with_default_system(tokenizer, template, TEXT, splits_special=True)
    turns = [*QUESTION, assistant("roots"), user("and light"), assistant("leaves")]
    for opening in ([], [system("basil")], [system("")]):
        written = (opening or [system(TEXT)]) + turns
        found = encode_chat(Encoder(tokenizer, changed, False), opening + turns)
        assert [each.ids.tolist() for each in found] == [each.ids.tolist() for each in encode_chat(plain, written)]
        prompt = plain.chat.prompt(Conversation(tuple(written[:-1])))
        assert render(tokenizer, opening + turns[:-1], chat_template=changed) == prompt


def test_the_message_outlasts_a_replaced_stop_token_and_reaches_ollama():
    tokenizer = tiny.build_tokenizer(adds_bos=False)
    template = with_terminator_replaced(with_default_system(tokenizer, tiny.CHATML, "basil", True), "<|im_end|>", "<s>")
    assert render(tokenizer, QUESTION, chat_template=template).startswith("<|im_start|>system\nbasil<s>")
    assert "basil" not in with_default_system(tokenizer, template, "mint", True)
    assert 'SYSTEM """basil"""' in modelfile("m.gguf", Encoder(tokenizer, template, False), [], 99)


def test_the_server_still_parses_tool_calls():
    tokenizer = tiny.build_tokenizer()
    tokenizer.chat_template = with_default_system(tokenizer, template_text("qwen3"), TEXT, True)
    assert "tool_calls" in find_response_template(tokenizer)["fields"]
    assert TEXT in render(tokenizer, QUESTION)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"system": " "}, "is empty"),
        ({"system": "prompts/system.txt"}, "not a file"),
        ({"system": "a\x1b"}, "position 2"),
        ({"system": "stop at <|im_end|>"}, "special token <|im_end|>"),
        ({"system": "basil", "mode": "embedding"}, "--mode embedding trains on none"),
        ({"system": "basil"}, "--train_data has none"),
    ],
)
def test_a_message_that_cannot_apply_is_refused(flags, words, llama, data_files, refusal):
    assert words in refusal("data", model=llama, train_data=data_files[0], retention_weight=0, **flags)


def test_a_tool_template_that_drops_the_message_is_refused():
    tokenizer = tiny.build_tokenizer(template=TEMPLATES | {"tool_use": "{{ messages[-1]['content'] }}"})
    with pytest.raises(InputError, match="no system message beside tools"):
        with_default_system(tokenizer, tiny.CHATML, "basil", True)


def test_llama_factorys_flag_means_the_same():
    assert translate(parse(["train", "--default_system", TEXT])[1])[0]["system"] == TEXT


def test_eval_gives_the_base_the_message_that_the_run_was_trained_with(run, base):
    chat = [*QUESTION, assistant("basil")]
    beside_the_run = adaptgrit.eval([base, run], [{"messages": chat}])["loss_gen"]
    assert beside_the_run == pytest.approx(adaptgrit.eval(base, [{"messages": [system(TEXT), *chat]}])["loss_gen"])
    assert beside_the_run != pytest.approx(adaptgrit.eval(base, [{"messages": chat}])["loss_gen"])


def test_the_report_and_the_card_say_how_to_chat_without_the_message(run):
    assert "That check ran without your --system message" in (run / "report.html").read_text()
    assert "For general chat, send another." in (run / "merged" / "README.md").read_text()
