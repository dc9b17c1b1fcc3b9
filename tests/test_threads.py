"""Calls from several threads at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

import adaptgrit
from tests.support.ranks import in_ranks, steps_of


def test_a_load_does_not_touch_the_layers_of_another_thread(trained, monkeypatch):
    real, devices = LlamaMLP.__init__, set()

    def build(self, config):
        (other := threading.Thread(target=lambda: devices.add(torch.nn.Linear(1, 1).weight.device.type))).start()
        other.join()
        real(self, config)

    monkeypatch.setattr(LlamaMLP, "__init__", build)
    adaptgrit.load(trained)
    assert devices == {"cpu"}


def test_loads_merges_and_runs_overlap_and_leave_the_process_as_it_was(trained, flags, tmp_path):
    def overlap(_):
        def embed():
            return adaptgrit.load(trained).encode_query(["why the lamp turns green"])

        def train(name):
            run = adaptgrit.train(**flags | {"output_dir": tmp_path / name}, lora_dropout=0.3, dtype="fp32")
            return [line["loss"] for line in steps_of(run.output_dir)]

        vectors, losses = embed(), train("alone")
        with ThreadPoolExecutor(6) as pool:
            loads = [pool.submit(embed) for _ in range(3)]
            runs = [pool.submit(train, name) for name in "ab"]
            assert pool.submit(adaptgrit.merge, trained, tmp_path / "merged").result().verified
        for found in (*(load.result() for load in loads), embed()):
            np.testing.assert_allclose(found, vectors, atol=1e-6)
        np.testing.assert_allclose([run.result() for run in runs], [losses] * 2, rtol=1e-5)
        return torch.nn.Linear(1, 1).weight.device.type, torch.get_default_dtype()

    # In a process of its own, which a failure would spoil for every later test.
    assert in_ranks(1, overlap) == [("cpu", torch.float32)]
