"""A trained SmolLM2 in real llama-server and real Ollama. CONTRIBUTING.md says how to install them.

They run if the programs are on the PATH, LLAMA_CPP names the converter's folder, and the model is in the Hub's cache.
"""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import suppress

import httpx
import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache
from transformers import AutoTokenizer

import adaptgrit
from adaptgrit.config.files import PRESETS
from adaptgrit.export.llama_cpp import running_llama_server
from tests.support import tiny
from tests.support.ranks import wait_until

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
HAS_TOOLS = (
    shutil.which("llama-server") and os.environ.get("LLAMA_CPP") and try_to_load_from_cache(BASE, "model.safetensors")
)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not HAS_TOOLS, reason="needs llama.cpp, LLAMA_CPP and SmolLM2")]

PASSAGES = [row["pos"][0] for row in tiny.read_jsonl(PRESETS / "quickstart" / "heldout_pairs.jsonl")]
TEXTS = ["Where is the water tank?", " ".join(PASSAGES[:8]), "\n\n".join(PASSAGES[:2]) + "\n"]
CHATS = [
    [{"role": "user", "content": "Why is the lamp red?"}],
    [{"role": role, "content": f'Say "{role}".'} for role in ("system", "user", "assistant", "user")],
]


def train_and_merge(folder, gguf, **flags):
    data = [PRESETS / "quickstart" / name for name in ("pairs.jsonl", "chats.jsonl")]
    run = adaptgrit.train(
        model=BASE,
        train_data=data,
        output_dir=folder / "run",
        max_steps=4,
        batch_size=6,
        generative_batch_size=2,
        warmup_ratio=0,
        **flags,
    )
    return run, adaptgrit.merge(run, folder / "merged", gguf=gguf, llama_cpp=os.environ["LLAMA_CPP"])


def cosines(vectors, expected):
    return (np.array(vectors) * expected).sum(1) / np.linalg.norm(vectors, axis=1)


def prompt_ids(merged, messages):
    return AutoTokenizer.from_pretrained(merged.output_dir).apply_chat_template(messages, add_generation_prompt=True)[
        "input_ids"
    ]


def test_llama_server_serves_both_skills_on_one_port(tmp_path):
    run, merged = train_and_merge(tmp_path, "Q8_0")
    assert (run.output_dir / "checkpoint-4" / "sink.safetensors").exists()
    assert min(merged.gguf.cosines.values()) >= 0.999
    model = adaptgrit.load(run)
    with running_llama_server(shutil.which("llama-server"), merged.gguf.path.with_name("presets.ini")) as post:
        vectors = [each["embedding"] for each in post("/v1/embeddings", {"model": "embed", "input": TEXTS})["data"]]
        reply = post("/v1/chat/completions", {"model": "chat", "messages": CHATS[0], "max_tokens": 3, "temperature": 0})
    assert cosines(vectors, model.encode_document(TEXTS)).min() >= 0.999
    assert reply["usage"]["prompt_tokens"] == len(prompt_ids(merged, CHATS[0]))
    assert reply["choices"][0]["message"]["content"] == model.generate(CHATS[0], max_new_tokens=3)


@pytest.fixture
def ollama(tmp_path):
    """Yield a client of an Ollama with a home and a port of its own, and a function that runs its command."""
    if not shutil.which("ollama"):
        pytest.skip("needs Ollama")
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {
        "HOME": str(tmp_path),
        "OLLAMA_HOST": host,
        "OLLAMA_MODELS": str(tmp_path / "models"),
        "OLLAMA_NO_CLOUD": "1",
    }
    with (
        subprocess.Popen(["ollama", "serve"], env=environment, process_group=0) as server,
        httpx.Client(base_url=f"http://{host}", timeout=900) as client,
    ):

        def is_up():
            with suppress(httpx.TransportError):
                return client.get("/api/version").is_success

        try:
            wait_until(is_up)
            yield client, lambda *words, cwd: subprocess.run(["ollama", *words], env=environment, cwd=cwd, check=True)
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def test_ollama_has_our_prompts_and_the_presets_vectors(ollama, tmp_path):
    (client, command), (run, merged) = ollama, train_and_merge(tmp_path, "F16", config="ollama")
    command("create", "my-model", cwd=merged.gguf.path.parent)
    command("create", "my-embedder", "-f", "Modelfile.embed", cwd=merged.gguf.path.parent)
    tokenizer = AutoTokenizer.from_pretrained(merged.output_dir)
    for messages in CHATS:
        body = {"model": "my-model", "messages": messages, "stream": False, "options": {"num_predict": 1}}
        rendered = client.post("/api/chat", json=body | {"_debug_render_only": True}).json()["_debug_info"][
            "rendered_template"
        ]
        assert tokenizer(rendered, add_special_tokens=False)["input_ids"] == prompt_ids(merged, messages)
        assert client.post("/api/chat", json=body).json()["prompt_eval_count"] == len(prompt_ids(merged, messages))
    assert f"as text + {tokenizer.eos_token!r}" in merged.serving
    found = client.post(
        "/api/embed", json={"model": "my-embedder", "input": [text + tokenizer.eos_token for text in TEXTS]}
    ).json()
    print(
        "Ollama's cosines:", found_cosines := cosines(found["embeddings"], adaptgrit.load(run).encode_document(TEXTS))
    )
    assert found_cosines.min() >= 0.999
