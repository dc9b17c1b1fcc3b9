"""A real server on a free port of this process, and OpenAI's own client for it."""

from contextlib import contextmanager

import openai

from adaptgrit.config.commands import ServeConfig
from adaptgrit.config.flags import from_keywords
from adaptgrit.serving.server import running_server


@contextmanager
def serving(model, **flags):
    """Yield the running server and a client. The model's name is "tiny"."""
    config = from_keywords(ServeConfig, model=model, **{"port": 0, "served_model_name": "tiny"} | flags)
    with (
        running_server(config) as server,
        openai.OpenAI(base_url=server.url, api_key="-", max_retries=0) as client,
    ):
        yield server, client
