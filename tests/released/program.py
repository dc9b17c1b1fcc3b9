"""A program for release 0.1.0 that calls each of its functions. It runs in a copy of tests/runs/format-1."""

from pathlib import Path

import numpy as np

import adaptgrit

flags = {"config": "run/config.yaml", "init": "lora", "max_steps": 2, "eval_data": "pairs.jsonl"}
plan = adaptgrit.plan(**flags)
assert plan["fits"] and plan["peak_bytes"] > 0 and set(plan["passes"]) == {"contrastive", "language"}
assert len(adaptgrit.data(**flags, dump="examples.jsonl")["sources"]) >= 2

run = adaptgrit.train(**flags, output_dir="again")
assert isinstance(run, adaptgrit.TrainResult) and run.num_steps == 2
assert run.before.keys() == run.after.keys() >= {"ndcg@10"}
merged = adaptgrit.merge(run, "merged", dtype="fp32")
assert merged.verified and merged.serving and merged.deviation.keys() == merged.training_change.keys()

model = adaptgrit.load(model=merged, bits=16)
texts = ["water the basil", "the lamp is red"]
vectors = model.encode_document(texts)
assert isinstance(model, adaptgrit.Model) and model.similarity(model.encode_query("lamp"), vectors).shape == (1, 2)
assert model.encode(texts, prompt="why", truncate_dim=4).shape == (2, 4)
reply = adaptgrit.generate(model=merged, prompt="lamp", max_new_tokens=3)
assert reply == "".join(model.generate([{"role": "user", "content": "lamp"}], stream=True, max_new_tokens=3))

Path("texts.txt").write_text("\n".join(texts))
assert np.allclose(np.load(adaptgrit.embed(model=merged, input="texts.txt", output="texts.npy")), vectors, atol=1e-5)
found = adaptgrit.ask(model=merged, corpus="texts.txt", prompt="lamp", vectors="texts.npy", max_new_tokens=3)
assert isinstance(found["answer"], str) and found["sources"][0].keys() >= {"id", "score", "text"}
assert 0 < adaptgrit.eval(model=[run, "base"], eval_data="pairs.jsonl")["ndcg@10"] <= 1
assert adaptgrit.mine(model=run, train_data="pairs.jsonl", output="mined.jsonl").exists()
assert "torch" in adaptgrit.env()

try:
    adaptgrit.train(model="base", output_dir="nothing")
except adaptgrit.InputError as error:
    print("refused:", error)
