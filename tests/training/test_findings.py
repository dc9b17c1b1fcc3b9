"""What the end of a run says of its scores."""

import math
import shutil

import pytest

import adaptgrit
from adaptgrit.dataset import builtin
from adaptgrit.training.findings import derive_findings
from tests.support import tiny
from tests.support.reference import PlainObjective, load_stock


def notes_of(before, after, bm25, chat_losses=(2.0, 2.0), **counts):
    counts = {"num_passages": 50, "num_passages_in_training": 0, "num_queries_in_training": 0} | counts
    common = {"queries": [f"q{number}" for number in range(len(after))], "bm25": bm25} | counts
    stages = zip(("before", "after"), (0, 5), (before, after), chat_losses, strict=True)
    samples = {
        name: {"step": step, "retrieval": common | {"ndcg@10": values}, "chat_loss": loss}
        for name, step, values, loss in stages
    }
    assert derive_findings(samples, 4, {}) == {"notes": [], "verdict": "not measured"}
    return " ".join(derive_findings(samples, 5, {})["notes"])


def test_each_doubt_is_raised_only_where_it_holds():
    low, middle, high = ([value, 1.0] * 60 for value in (0.0, 0.5, 1.0))
    sound = notes_of(low, high, middle)
    assert sound.startswith("The model beats BM25, by 0.250. General chat ability has survived")
    assert "loses to BM25, by 0.250, when it searches by its single vector" in notes_of(low, middle, high)
    assert "made retrieval worse, by 0.250" in notes_of(high, middle, low)
    assert "level with BM25" in notes_of(low, middle, middle[::-1])
    assert "cannot tell whether training helped" in notes_of(middle[::-1], middle, low)
    assert "too small to tell models apart. Hold out at least 100 queries." in notes_of(low[:9], high[:9], low[:9])
    assert "at least 30 passages." in notes_of(low, high, middle, num_passages=12)
    assert "Of the 50 held-out passages, 7 also occur in training" in notes_of(
        low, high, low, num_passages_in_training=7
    )
    assert "has suffered" in notes_of(low, high, middle, (2.0, 2.5))


def test_bm25_reads_whole_texts_and_the_rest_is_what_eval_gives(flags, llama, cli, tmp_path):
    """Only its last word, which the model never sees, ties a passage to its query."""
    rows = [
        {"query": f"<b>key{n}</b>", "pos": [f"{row['pos'][0]} key{n}"]} for n, row in enumerate(tiny.pair_rows(15, 7))
    ]
    flags |= {"eval_data": tiny.write_jsonl(tmp_path / "held.jsonl", rows), "passage_max_len": 6, "save_steps": 1}
    flags["train_data"] = [
        *flags["train_data"],
        tiny.write_jsonl(tmp_path / "seen.jsonl", [rows[0] | {"query": "why", "neg": "pod"}]),
    ]
    run = adaptgrit.train(**flags)
    found, compared = run.findings["retrieval"], adaptgrit.eval([llama, run], rows, passage_max_len=6)["rows"]
    assert (found["num_queries"], found["num_passages"], found["num_passages_in_training"]) == (15, 15, 1)
    assert found["ndcg@10"]["bm25"]["value"] == 1
    for name, row in zip(("before", "after", "bm25"), compared, strict=True):
        assert found["ndcg@10"][name]["interval"] == pytest.approx(row["intervals"]["ndcg@10"])
    assert found["gain_over"]["before"]["interval"] == pytest.approx(compared[1]["difference_intervals"]["ndcg@10"])

    def ndcg_by_query(model):
        scores = (
            model.encode_query([row["query"] for row in rows]) @ model.encode_document([r["pos"][0] for r in rows]).T
        )
        ranks = (scores > scores.diagonal()[:, None]).sum(1)
        return [1 / math.log2(rank + 2) * (rank < 10) for rank in ranks]

    before, after = (ndcg_by_query(adaptgrit.load(model, passage_max_len=6)) for model in (llama, run))
    losses = {row["query"]: old - new for row, old, new in zip(rows, before, after, strict=True) if new < old}
    assert (found["num_worse"], found["worst"][0]["query"]) == (len(losses), max(losses, key=losses.get))
    page = (run.output_dir / "report.html").read_text()
    assert "<b>key" not in page

    # A resumed run still knows each query's score before training.
    shutil.rmtree(run.output_dir / "checkpoint-2")
    printed = cli("train", **flags, resume=True)[1]
    for words in ("15 queries, 15 passages", f"Worse: {len(losses)}.", "loses to BM25", "too small", "also occur"):
        assert words in printed
        assert words in page


def test_a_split_off_set_is_scored_by_bm25_on_its_own_rows(flags):
    rows = [{"query": f"key{n}", "pos": [f"lamp key{n}"], "neg": [f"lamp key{(n + 1) % 20}"]} for n in range(20)]
    found = adaptgrit.train(**flags | {"train_data": rows}, eval_fraction=0.3).findings["retrieval"]
    assert found["num_queries"] == len(tiny.read_jsonl(flags["output_dir"] / "held_out.jsonl")) > 3
    assert (found["num_passages_in_training"], found["ndcg@10"]["bm25"]["value"]) == (0, 1)


@pytest.mark.usefixtures("all_check_chats")
def test_the_chat_loss_is_stock_transformers_even_with_no_chats_and_nothing_held_out(flags, llama):
    run = adaptgrit.train(**flags, mode="embedding", merge_and_save=True)
    for stage, folder in (("before", llama), ("after", run.merged.output_dir)):
        expected = PlainObjective(load_stock(folder), llama).loss_gen(builtin._read("general_chats"))
        assert run.findings["chat_loss"][stage] == pytest.approx(expected.item(), rel=1e-4)
    assert run.before == run.after == {}
    assert "General chat ability" in (run.output_dir / "report.html").read_text()


def test_passages_that_are_the_same_once_cut_are_counted_and_bm25_tells_them_apart(flags):
    rows = [{"query": f"key{n}", "pos": [f"{['lamp ', 'seed '][n % 2] * 20}key{n}"]} for n in range(12)]
    findings = adaptgrit.train(**flags | {"eval_data": rows, "passage_max_len": 8, "max_steps": 1}).findings
    assert (findings["retrieval"]["num_passages"], findings["retrieval"]["ndcg@10"]["bm25"]["value"]) == (12, 1)
    assert any(note.startswith("10 held-out passages are the same as another") for note in findings["notes"])
