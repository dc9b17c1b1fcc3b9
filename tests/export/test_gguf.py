"""`merge --gguf`, as far as it goes without llama.cpp. test_real_tools.py has the rest."""

import pytest
from trl import chat_template_utils

from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.export import merge
from adaptgrit.export.gguf import GgufWriter, modelfile
from adaptgrit.export.llama_cpp import LlamaCpp
from adaptgrit.utils import errors as extras
from tests.support import tiny


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A llama.cpp whose converter knows Llama and then fails."""
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(extras, "find_spec", lambda _: True)
    (folder := tmp_path / "llama.cpp" / "build" / "bin").mkdir(parents=True)
    for name in ("llama-quantize", "llama-server"):
        (folder / name).touch(0o755)
    script = "import sys\nprint('- LlamaForCausalLM') if len(sys.argv) == 2 else sys.exit('tokenizer unknown')"
    (tmp_path / "llama.cpp" / "convert_hf_to_gguf.py").write_text(script)
    return tmp_path / "llama.cpp"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("convert_hf_to_gguf.py", None, "Clone https://github.com/ggml-org/llama.cpp"),
        ("build/bin/llama-quantize", None, "llama-quantize, which was not found"),
        ("build/bin/llama-server", None, "conda install -c conda-forge llama.cpp"),
        ("convert_hf_to_gguf.py", "import absent_module", "No module named 'absent_module'"),
        ("convert_hf_to_gguf.py", "print('Other')", "does not know LlamaForCausalLM"),
    ],
)
def test_a_missing_tool_is_named_before_the_merge(
    name, content, words, checkout, trained, refusal, tmp_path, monkeypatch
):
    monkeypatch.setattr(merge, "_write_merge", None)
    (checkout / name).write_text(content) if content else (checkout / name).unlink()
    assert words in refusal("merge", trained, output_dir=tmp_path / "merged", gguf="q8_0", llama_cpp=checkout)


def test_an_unknown_type_is_refused(trained, refusal, tmp_path):
    assert "Q4_K_M" in refusal("merge", trained, output_dir=tmp_path / "merged", gguf="Q4")


def test_a_failed_conversion_keeps_the_merge(checkout, trained, cli, tmp_path):
    status, _, errors = cli("merge", trained, output_dir=tmp_path / "merged", gguf="Q8_0", llama_cpp=checkout)
    assert (status, "converter failed: tokenizer unknown" in errors) == (1, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".merged.runs", "llama.cpp", "merged"]
    assert cli("generate", tmp_path / "merged", prompt="water", max_new_tokens=1)[0] == 0


@pytest.mark.parametrize(
    ("unquantised", "status", "words"),
    [
        (0.9999, 0, "Quantised to Q4_K_M, its vectors have a cosine of 0.9800"),
        (0.9, 1, "even unquantised, its vectors have a cosine of 0.9000"),
    ],
)
def test_quantisation_error_is_a_warning_and_any_other_error_a_failure(
    unquantised, status, words, checkout, trained, cli, tmp_path, monkeypatch
):
    cosines = {"unquantised.gguf": unquantised, "model-Q4_K_M.gguf": 0.98}
    monkeypatch.setattr(LlamaCpp, "convert", lambda *_: None)
    monkeypatch.setattr(LlamaCpp, "quantise", lambda _, whole, gguf, kind: gguf.touch())
    monkeypatch.setattr(GgufWriter, "_measure", lambda _, gguf, reference: ({"short queries": cosines[gguf.name]}, {}))
    found, _, errors = cli("merge", trained, output_dir=tmp_path / "merged", gguf="Q4_K_M", llama_cpp=checkout)
    assert (found, words in errors) == (status, True)
    assert (tmp_path / "merged" / "gguf").exists() == (status == 0)


def modelfile_of(template, adds_bos=False):
    return modelfile(
        "m.gguf", Encoder(tiny.build_tokenizer(adds_bos, template=template), template, False), ["<|im_end|>"], 99
    )


def test_the_modelfile_has_the_default_system_message_and_the_stop_token():
    lines = modelfile_of(chat_template_utils.qwen2_5_chat_template).splitlines()
    assert lines[0] == "FROM ./m.gguf"
    assert lines[-3].startswith('SYSTEM """You are Qwen')
    assert lines[-2:] == ['PARAMETER stop "<|im_end|>"', "PARAMETER num_ctx 99"]


def test_a_templates_text_stays_text():
    text = modelfile_of('{{ bos_token }}{{ \'"""{{ .X }}\' }}' + tiny.CHATML, adds_bos=True)
    assert (text.count('"""'), "<s>" in text) == (2, False)
    assert r'{{ "\x22\x22\x22{{ .X }}<|im_start|>user\n" }}' in text


def test_a_template_without_the_bos_that_ollama_adds_gets_no_modelfile():
    assert modelfile_of(tiny.CHATML, adds_bos=True) is None


def test_a_template_that_counts_its_turns_gets_no_modelfile():
    assert modelfile_of(tiny.CHATML.replace("<|im_end|>", "{{ loop.index }}<|im_end|>")) is None
