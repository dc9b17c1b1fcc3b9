"""The routes through OpenAI's own client, against `generate`, `embed` and `ask`."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
from transformers import AutoTokenizer

import adaptgrit
from tests.support import tiny
from tests.support.serving import serving

MESSAGES = [{"role": "system", "content": "basil"}, {"role": "user", "content": "why the lamp turns green"}]
PENALTY = {"repetition_penalty": 20.0}
TEXTS = [row["pos"][0] for row in tiny.pair_rows()]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    (path := tmp_path_factory.mktemp("corpus") / "passages.txt").write_text("\n".join(TEXTS))
    return path


@pytest.fixture(scope="module")
def served(trained, corpus):
    with serving(trained, corpus=corpus, max_batch_size=8, max_new_tokens=10) as found:
        yield found


@pytest.fixture
def client(served):
    return served[1]


@pytest.fixture(scope="module")
def model(trained):
    return adaptgrit.load(trained)


def chat(client, messages=MESSAGES, **options):
    return client.chat.completions.create(model="tiny", messages=messages, extra_body=PENALTY, **options)


def test_a_reply_is_that_of_generate_whole_and_streamed(client, model, trained):
    for options in ({}, {"temperature": 2.0, "top_p": 0.9, "seed": 4}):
        expected, reply = (
            model.generate(MESSAGES, max_new_tokens=20, **PENALTY, **options),
            chat(client, max_tokens=20, **options),
        )
        assert reply.choices[0].message.content == expected
        *chunks, last = chat(
            client, max_completion_tokens=20, stream=True, stream_options={"include_usage": True}, **options
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
        assert (chunks[-1].choices[0].finish_reason, last.usage) == (reply.choices[0].finish_reason, reply.usage)
    prompt = AutoTokenizer.from_pretrained(trained / "merged").apply_chat_template(MESSAGES, add_generation_prompt=True)
    short = chat(client, max_tokens=2)
    assert (short.usage.prompt_tokens, short.usage.completion_tokens) == (len(prompt["input_ids"]), 2)
    assert (short.choices[0].finish_reason, short.model) == ("length", "tiny")
    assert [each.id for each in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]


def test_a_stop_string_ends_the_reply_and_is_never_sent(client):
    whole = chat(client, max_tokens=30).choices[0].message.content
    stop = next(whole[n : n + 3] for n in range(4, len(whole)) if "\ufffd" not in whole[n : n + 3])
    reply = chat(client, max_tokens=30, stop=["never there", stop])
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (whole[: whole.index(stop)], "stop")
    pieces = [chunk.choices[0].delta.content or "" for chunk in chat(client, max_tokens=30, stop=stop, stream=True)]
    assert "".join(pieces) == reply.choices[0].message.content


def test_greedy_replies_and_vectors_under_load_equal_those_made_alone(client, model):
    def both(text):
        reply = chat(client, [{"role": "user", "content": text}]).choices[0].message.content
        return reply, client.embeddings.create(model="tiny", input=text).data[0].embedding

    with ThreadPoolExecutor(12) as threads:
        replies, vectors = zip(*threads.map(both, 2 * TEXTS), strict=True)
    assert list(replies) == 2 * [model.generate(text, max_new_tokens=10, **PENALTY) for text in TEXTS]
    np.testing.assert_allclose(vectors, model.encode_document(2 * TEXTS), atol=1e-5)


def test_vectors_are_those_of_embed(client, model, trained, corpus, tmp_path):
    def embed(name="tiny", texts=TEXTS, **options):
        return np.array([each.embedding for each in client.embeddings.create(model=name, input=texts, **options).data])

    np.testing.assert_allclose(embed(), np.load(adaptgrit.embed(trained, corpus, tmp_path / "v.npy")), atol=1e-5)
    np.testing.assert_allclose(
        embed(dimensions=8, encoding_format="float"), model.encode_document(TEXTS, truncate_dim=8), atol=1e-5
    )
    for queries in (embed("tiny:query"), embed(extra_body={"input_type": "query"})):
        np.testing.assert_allclose(queries, model.encode_query(TEXTS), atol=1e-5)
    assert not np.allclose(queries, embed(), atol=1e-3)
    found = client.embeddings.create(model="tiny", input=[TEXTS[0], "water " * 2000], encoding_format="base64")
    np.testing.assert_allclose(np.frombuffer(base64.b64decode(found.data[0].embedding), "<f4"), embed()[0], atol=1e-5)
    assert [each.truncated for each in found.data] == [False, True]


EARLIER = [{"role": "user", "content": TEXTS[0]}, {"role": "assistant", "content": TEXTS[1]}]


@pytest.mark.parametrize(
    "options",
    [{}, {"retrieval": "hybrid", "num_sources": 2}, {"retrieval": "bm25", "prompt": "zebra"}, {"messages": EARLIER}],
)
def test_ask_answers_as_the_command_does(options, served, trained, corpus):
    options = {"prompt": TEXTS[2], "max_new_tokens": 6} | options
    found = httpx.post(f"{served[0].url}/ask", json=options).json()
    if "messages" in options:
        options["prompt"] = [*options.pop("messages"), {"role": "user", "content": options["prompt"]}]
    expected = adaptgrit.ask(trained, corpus, **options)
    for source in expected["sources"]:
        source["score"] = pytest.approx(source["score"], abs=1e-5)
    assert found == expected


USER = [{"role": "user", "content": "water"}]
TOOL = {"type": "function", "function": {"name": "look_up"}}


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("chat/completions", {"n": 2}, 400, "n is supported only as 1"),
        ("chat/completions", {"frequency_penalty": 0.5}, 400, "frequency_penalty"),
        ("chat/completions", {"response_format": {"type": "json_object"}}, 400, "response_format"),
        ("chat/completions", {"temprature": 1}, 400, "Did you mean temperature?"),
        ("chat/completions", {"temperature": "hot"}, 400, "temperature"),
        ("chat/completions", {"max_tokens": 0}, 400, "max_tokens"),
        ("chat/completions", {"max_tokens": 1, "max_completion_tokens": 2}, 400, "two limits"),
        ("chat/completions", {"stream_options": {"include_usage": True}}, 400, "stream"),
        ("chat/completions", {"tools": [TOOL]}, 400, "cannot parse this model's tool calls"),
        ("chat/completions", {"tool_choice": "required"}, 400, "tool_choice"),
        ("chat/completions", {"reasoning_effort": "low"}, 400, "template has no reasoning_effort"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        (
            "chat/completions",
            {"messages": [*USER, {"role": "assistant", "tool_calls": [TOOL]}, *USER]},
            400,
            "leaves out",
        ),
        ("chat/completions", {"messages": [{"role": "user", "content": "water " * 5000}]}, 400, "Shorten"),
        ("chat/completions", {"model": "gpt-4o"}, 404, 'only the model "tiny"'),
        ("chat/completions", b'{"messages": [', 400, "Invalid JSON"),
        ("chat/completions", b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "Invalid JSON"),
        ("chat/completions", b"[" * 10_000, 400, "Invalid JSON"),
        ("embeddings", {"input": [[1, 2]], "model": "ada"}, 400, "check_embedding_ctx_length=False"),
        ("embeddings", {"input": [1, 2]}, 400, "check_embedding_ctx_length=False"),
        ("embeddings", {"input": ["a", ""]}, 400, "none may be empty"),
        ("embeddings", {"input": ["a"] * 9}, 413, "--max_batch_size"),
        ("embeddings", {"dimensions": 33}, 400, "32 dimensions"),
        ("embeddings", {"model": "tiny:query", "input_type": "document"}, 400, "Keep one"),
        ("ask", {"prompt": " "}, 400, "prompt"),
        ("completions", {}, 404, "Not Found"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str | bytes) else None,
)
def test_what_cannot_be_honoured_is_refused(route, body, status, words, served):
    usual = {"chat/completions": {"messages": USER}, "embeddings": {"input": "a"}}.get(route, {})
    response = httpx.post(
        f"{served[0].url}/{route}", content=body if isinstance(body, bytes) else json.dumps(usual | body)
    )
    assert (response.status_code, response.json()["error"].keys()) == (status, {"message", "type", "param", "code"})
    assert words in response.json()["error"]["message"]


def test_values_that_ask_for_nothing_pass(client):
    neutral = {
        "n": 1,
        "frequency_penalty": 0.0,
        "logprobs": False,
        "user": "ann",
        "response_format": {"type": "text"},
        "stop": None,
    }
    first = chat(client, **neutral).choices[0].message
    assert first.content == chat(client).choices[0].message.content
    assert chat(client, [*MESSAGES, first.model_dump(), *USER]).usage.prompt_tokens > chat(client).usage.prompt_tokens
    with pytest.raises(openai.BadRequestError) as refused:
        chat(client, logprobs=True)
    assert refused.value.param == "logprobs"


@pytest.mark.slow
def test_langchain_retrieves_and_answers(served, model):
    langchain = pytest.importorskip("langchain_openai")
    from langchain_core.vectorstores import InMemoryVectorStore

    where = {"base_url": served[0].url, "api_key": "-"}
    documents, queries = (
        langchain.OpenAIEmbeddings(model=name, check_embedding_ctx_length=False, **where)
        for name in ("tiny", "tiny:query")
    )
    found = InMemoryVectorStore.from_texts(TEXTS, documents).similarity_search_by_vector(
        queries.embed_query("why green"), k=3
    )
    order = model.similarity(model.encode_query("why green"), model.encode_document(TEXTS))[0].argsort(descending=True)
    assert [each.page_content for each in found] == [TEXTS[number] for number in order[:3]]
    llm, prompt = langchain.ChatOpenAI(model="tiny", max_tokens=9, **where), f"{found[0].page_content}\nwhy green"
    assert (
        llm.invoke(prompt).content
        == "".join(each.content for each in llm.stream(prompt))
        == model.generate(prompt, max_new_tokens=9)
    )
