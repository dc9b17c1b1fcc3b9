"""What inference assumes of a model that does not say how it embeds."""

import json
import shutil

from adaptgrit.config.commands import LoadConfig
from adaptgrit.inference.opening import open_model
from adaptgrit.model import defaults


def test_a_stock_model_keeps_its_defaults_when_those_of_training_change(llama, monkeypatch):
    monkeypatch.setitem(defaults._TRAINING_DEFAULTS, "pooling_method", "lasttoken")
    embedding = open_model(str(llama), LoadConfig()).spec.embedding
    assert (embedding.attn, embedding.pooling_method) == ("bbcc", "mean")


def test_sentence_transformers_files_without_a_length_limit_get_the_usual_ones(model_of, tmp_path):
    folder = shutil.copytree(model_of("bloom"), tmp_path / "model")
    (folder / "modules.json").write_text("[]")
    tokenizer = json.loads((folder / "tokenizer_config.json").read_text())
    del tokenizer["model_max_length"]
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    embedding = open_model(str(folder), LoadConfig()).spec.embedding
    assert (embedding.query_max_len, embedding.passage_max_len) == (256, 512)
