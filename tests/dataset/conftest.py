import itertools
import shutil

import pytest

import adaptgrit
from adaptgrit.config.files import resolve_train_config
from adaptgrit.dataset.loading import locate_data
from adaptgrit.model.base.pretrained import open_base
from adaptgrit.training.prepare import prepare_run
from tests.dataset.support import as_jsonl
from tests.support import tiny


@pytest.fixture(scope="session")
def weightless(llama, tmp_path_factory):
    """A model's config and tokenizer, which are all that its data needs."""
    return shutil.copytree(llama, tmp_path_factory.mktemp("base") / "model", ignore=lambda *_: ["model.safetensors"])


@pytest.fixture(scope="session")
def base(weightless):
    return open_base(str(weightless))


@pytest.fixture
def write(tmp_path):
    """Writes bytes, text or rows (as JSONL) to a file."""

    def run(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = as_jsonl(content) if isinstance(content, list) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return run


@pytest.fixture
def preview(weightless):
    given = {"model": weightless, "retention_weight": 0}
    return lambda *sources, **flags: adaptgrit.data(**given | {"train_data": list(sources)} | flags)


@pytest.fixture
def dump(preview, tmp_path):
    numbers = itertools.count()

    def run(*sources, **flags):
        path = tmp_path / f".dump-{next(numbers)}"
        preview(*sources, dump=path, **flags)
        return tiny.read_jsonl(path)

    return run


@pytest.fixture
def refused(refusal, weightless):
    return lambda *sources, **flags: refusal("data", model=weightless, train_data=list(sources), **flags)


@pytest.fixture
def job_of(base):
    def run(*sources, **flags):
        flags = {"model": base.files.name, "train_data": list(sources), "output_dir": "unused"} | flags
        config = resolve_train_config(None, flags)
        return prepare_run(config, locate_data(config), base)

    return run
