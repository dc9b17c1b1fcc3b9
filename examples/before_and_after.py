"""Shows both skills on held-out quickstart rows, before and after training, with stock libraries only.

python examples/before_and_after.py MERGED
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import SentenceTransformer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(__file__).resolve().parents[1] / "configs" / "quickstart"


def read_rows(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (DATA / name).read_text().splitlines()]


def find_pages(model: str, questions: list[str], pages: list[str]) -> list[str]:
    encoder = SentenceTransformer(
        model, model_kwargs={"dtype": torch.float32}, processor_kwargs={"chat_template": None}
    )
    if model == BASE:
        # The base is given bidirectional attention and mean pooling, which a merged folder declares itself.
        encoder[0].auto_model.config.is_causal = False
        encoder[1].pooling_mode = "mean"
    scores = encoder.similarity(encoder.encode_query(questions), encoder.encode_document(pages))
    return [pages[index] for index in scores.argmax(dim=1)]


def answer(model: str, chats: list[list[dict[str, str]]]) -> list[str]:
    generate = transformers.pipeline("text-generation", model, dtype=torch.float32)
    replies = generate(chats, max_new_tokens=40, do_sample=False, return_full_text=False)
    return [" ".join(reply[0]["generated_text"].split()) for reply in replies]


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    models = {"before": BASE, "after": sys.argv[1]}

    pairs = read_rows("heldout_pairs.jsonl")
    questions, right = [row["query"] for row in pairs], [row["pos"][0] for row in pairs]
    found = {stage: find_pages(model, questions, sorted(set(right))) for stage, model in models.items()}
    print(f"\nRetrieval: {len(questions)} held-out questions, {len(set(right))} held-out pages")
    for stage, pages in found.items():
        print(f"  {stage:<7} the right page comes first for {sum(map(str.__eq__, pages, right))}")
    changed = [number for number in range(len(pairs)) if found["before"][number] != found["after"][number]]
    for number in changed[:2]:
        print(f"\n  {questions[number]}")
        for stage, pages in found.items():
            print(f"  {stage:<7} {'right' if pages[number] == right[number] else 'wrong'}: {pages[number][:80]}...")

    chats = [row["messages"][:-1] for row in read_rows("heldout_chats.jsonl")[:2]]
    replies = {stage: answer(model, chats) for stage, model in models.items()}
    print("\nAnswers, each from a held-out page")
    for number, chat in enumerate(chats):
        print(f"\n  {chat[-1]['content'].splitlines()[-1]}")
        for stage, texts in replies.items():
            print(f"  {stage:<7} {texts[number]}")


if __name__ == "__main__":
    main()
