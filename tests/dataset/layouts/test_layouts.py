"""What the fields of each layout mean."""

import json
import shutil

import pytest

from tests.dataset.support import assistant, chat, encoder_for, pair, read_examples, system, template_text, user

CALL = {"type": "function", "function": {"name": "level", "arguments": {"tank": 2}}}
SCHEMA = {"name": "level", "parameters": {"type": "object"}}
TOOL_CHAT = {
    "messages": [user("q"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "40"}, assistant("a")],
    "tools": [{"type": "function", "function": SCHEMA}],
}


def said(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


CASES = {
    "Alpaca with everything": (
        {"instruction": "do", "input": "this", "output": "done", "system": "s", "history": [["q", "a"]], "text": "x"},
        {"messages": [system("s"), *chat("q", "a", "do\n\nthis", "done")["messages"]]},
    ),
    "Alpaca with nulls": ({"instruction": "do", "input": None, "output": 4, "history": None}, chat("do", "4")),
    "ShareGPT speakers": (
        {"conversations": said(*zip(["human", "gpt", " User", "ChatGPT", "user", "bing"], "abcdef", strict=True))},
        chat(*"abcdef"),
    ),
    "ShareGPT system": (
        {"conversations": said(("system", "s"), ("human", "q"), ("assistant", "a"))},
        {"messages": [system("s"), user("q"), assistant("a")]},
    ),
    "ShareGPT tools": (
        {
            "conversations": said(
                ("human", "q"),
                ("function_call", '{"name": "level", "arguments": {"tank": 2}}'),
                ("observation", "40"),
                ("gpt", "a"),
            ),
            "tools": '[{"name": "level", "parameters": {"type": "object"}}]',
        },
        TOOL_CHAT,
    ),
    "OpenAI arguments as a string, null content": (
        {
            "messages": [
                user("q"),
                assistant(None, tool_calls=[{"function": {"name": "level", "arguments": '{"tank": 2}'}}]),
                *TOOL_CHAT["messages"][2:],
            ],
            "tools": TOOL_CHAT["tools"],
        },
        TOOL_CHAT,
    ),
    "OpenAI developer, parts and weights": (
        {
            "messages": [
                {"role": "developer", "content": "s"},
                user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]),
                assistant("c", weight=0),
                user("d"),
                assistant("e", weight=1),
            ]
        },
        {"messages": [system("s"), user("a\nb"), assistant("c", weight=0), user("d"), assistant("e")]},
    ),
    "ms-swift's text, then parallel calls": (
        {
            "messages": [
                user("q"),
                assistant("Wait."),
                *[{"role": "tool_call", "content": json.dumps(CALL["function"])}] * 2,
            ]
        },
        {"messages": [user("q"), assistant("Wait.", tool_calls=[CALL, CALL])]},
    ),
    "LLaMA-Factory's reasoning before a call": (
        {
            "conversations": said(
                ("human", "q"), ("function_call", f"<think>\nHm.\n</think>\n{json.dumps(CALL['function'])}")
            )
        },
        {"messages": [user("q"), assistant("", reasoning_content="Hm.", tool_calls=[CALL])]},
    ),
    "LLaMA-Factory's parts": (
        {
            "messages": [
                user([{"type": "text", "value": "q"}]) | {"loss_weight": 0.0},
                assistant(
                    [
                        {"type": "reasoning", "value": "Hm."},
                        {"type": "text", "value": "a"},
                        {"type": "tool_call", "value": json.dumps(CALL["function"])},
                    ],
                    loss_weight=1.0,
                ),
            ]
        },
        {"messages": [user("q"), assistant("a", reasoning_content="Hm.", tool_calls=[CALL])]},
    ),
    "ms-swift's exchanges": (
        {"system": "s", "conversation": [{"human": "a", "assistant": "b"}, {"human": "c", "assistant": "d"}]},
        {"messages": [system("s"), *chat(*"abcd")["messages"]]},
    ),
    "variables for the template": (
        chat("q", "a") | {"chat_template_kwargs": '{"enable_thinking": false}'},
        chat("q", "a") | {"chat_template_kwargs": {"enable_thinking": False}},
    ),
    "a symmetric prompt": (
        pair("q", "p", "n") | {"prompt": "i", "type": "symmetric_sts"},
        pair(["i", "q"], ["i", "p"], ["i", "n"]),
    ),
    "TRL replies in the prompt are context": (
        {"prompt": chat("a", "b", "c")["messages"], "completion": [assistant("d")]},
        {"messages": [user("a"), assistant("b", weight=0), user("c"), assistant("d")]},
    ),
    "text with a class label": ({"text": "fine", "label": 0}, {"text": "fine"}),
    "gritlm turns": ({"text": list("abcd")}, chat(*"abcd")),
    "gritlm instructions": (pair(["i", "q"], ["j", "p"], ["", "n"]), pair(["i", "q"], ["j", "p"], "n")),
    "a string is one passage": ({"query": "q", "pos": "passage", "neg": "other"}, pair("q", "passage", "other")),
    "neg absent": ({"query": "q", "pos": ["p"]}, pair("q", "p")),
    "neg null": ({"query": "q", "pos": ["p"], "neg": None}, pair("q", "p")),
    "neg blank": ({"query": "q", "pos": ["p"], "neg": ["", None]}, pair("q", "p")),
    "names decide, not positions": ({"neg": ["n"], "pos": ["p"], "query": "q"}, pair("q", "p", "n")),
    "BGE": (pair("q", "p") | {"prompt": "i", "pos_scores": [1.5]}, pair(["i", "q"], "p")),
    "Tevatron": (
        {"query": "q", "positive_passages": [{"title": "T", "text": "p"}], "negative_passages": [{"text": "n"}]},
        pair("q", "T p", "n"),
    ),
    "numbered negatives": (
        {"anchor": "q", "positive": "p", "negative_10": "c", "negative_2": "b", "negative_1": "a", "label": 1},
        pair("q", "p", "a", "b", "c"),
    ),
    "ms-swift": (
        {"messages": [system("i"), user("q")], "positive_messages": [[user("p")]]},
        pair(["i", "q"], "p"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_layout(case, write):
    row, example = CASES[case]
    assert read_examples(write("row.jsonl", [row])) == [example]
    assert read_examples(write("dump.jsonl", [example])) == [example]


def test_rows_with_nothing_to_teach_are_counted(preview):
    rows = [
        {"anchor": "q", "positive": "p", "label": 0},
        {"messages": [user("q"), assistant("a", weight=0)]},
        chat("q", "a"),
    ]
    (source,) = preview(rows)["sources"]
    assert source["dropped"] == {"labelled 0, so no positive": 1, "every reply has weight 0": 1}
    assert (source["pairs"], source["conversations"]) == (0, 1)


@pytest.mark.parametrize(("first", "second"), [("query", "response"), ("Question", "Answer")])
def test_ambiguous_columns_are_settled_by_a_flag_or_asked_about(first, second, dump, refused, write):
    path, columns = write("rows.jsonl", [{first: "q", second: "a"}]), [first, second]
    message = refused(path)
    assert f'the columns ("{first}", "{second}") could teach answering or retrieval' in message
    assert f"--dataset_field {first} {second} to answer, --retrieval_field {first} {second} to retrieve" in message
    assert dump(path, mode="generative") == dump(path, dataset_field=columns) == [chat("q", "a")]
    assert dump(path, mode="embedding") == dump(path, retrieval_field=columns) == [pair("q", "a")]
    assert dump(path, dataset_field=columns, retrieval_field=columns) == [pair("q", "a"), chat("q", "a")]


def test_history_beside_query_and_response_is_kept(dump):
    assert dump([{"query": "c", "response": "d", "history": [["a", "b"]]}], mode="generative") == [chat(*"abcd")]


def test_own_columns_leave_other_sources_alone(dump, refused, write):
    assert dump([{"ask": "q", "tell": "a"}], [pair("q", "p")], dataset_field=["ask", "tell"]) == [
        chat("q", "a"),
        pair("q", "p"),
    ]
    path = write("rows.jsonl", [chat("q", "a")])
    assert "no source has all the columns of --dataset_field ask tell" in refused(path, dataset_field=["ask", "tell"])


def test_the_token_that_ends_a_call_stops_the_model_too(preview, weightless, tmp_path):
    model = shutil.copytree(weightless, tmp_path / "model")
    encoder_for(template_text("gptoss"))[0].save_pretrained(model)
    for row, stops in ((chat("q", "a"), ["<|return|>"]), (TOOL_CHAT | {"tools": []}, ["<|return|>", "<|call|>"])):
        assert preview([row], model=model, chat_template="gptoss")["stop_tokens"] == stops
