"""`adaptgrit serve`: loads the model, listens, and on a signal lets the running requests finish."""

import logging
import os
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from adaptgrit.config.serving import API_KEY_VARIABLE, ServeConfig
from adaptgrit.errors import InputError, RunError, summarise
from adaptgrit.inference.asking import Retriever, choose_retrieval
from adaptgrit.inference.embedding import open_with_texts
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.index import SearchCorpus
from adaptgrit.inference.opening import open_model
from adaptgrit.inference.scheduler import Scheduler
from adaptgrit.progress import Track
from adaptgrit.serving.app import build_app
from adaptgrit.serving.connections import WatchedConnection
from adaptgrit.serving.hosts import KnownHosts
from adaptgrit.serving.replies import find_response_template
from adaptgrit.serving.service import Service
from adaptgrit.signals import handling_signals

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunningServer:
    # As OpenAI's clients take it, with /v1.
    url: str
    service: Service
    server: uvicorn.Server
    thread: threading.Thread


def serve_until_stopped(config: ServeConfig, track: Track) -> None:
    with running_server(config, track) as running:
        server = running.server

        def stop(_: int) -> None:
            server.force_exit, server.should_exit = server.should_exit, True

        with handling_signals(stop):
            routes = ["chat/completions"] if running.service.scheduler else []
            routes += ["embeddings", "ask"] if config.corpus else ["embeddings"]
            logger.info(
                'Serving "%s" at %s (%s). Ctrl-C stops it.', running.service.name, running.url, ", ".join(routes)
            )
            while running.thread.is_alive() and not server.should_exit:
                running.thread.join(0.1)
            if not server.should_exit:
                raise RunError("the server ended by itself.\nIts own message stands above.")
            logger.info("Stopping once the running requests have finished. Another Ctrl-C drops them.")
            # From Python 3.12, uvicorn waits for its connections even when it is told not to. Its thread is a daemon.
            while running.thread.is_alive() and not server.force_exit:
                running.thread.join(0.1)


@contextmanager
def running_server(config: ServeConfig, track: Track) -> Iterator[RunningServer]:
    """Serve within the block, from a thread of its own, since a notebook's thread has an event loop already."""
    api_key = os.environ.get(API_KEY_VARIABLE) or None if config.api_key is None else config.api_key.strip()
    if api_key == "":
        raise InputError("--api_key is empty, which would let anyone in.\nGive a key, or leave the flag out.")
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(config.host, config.port))
        # Or a response's body would wait some 40 ms for its headers to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address, port = listener.getsockname()[:2]
        hosts = KnownHosts.of(config.host, address, config.allowed_hosts)
        if not (api_key or hosts.is_local):
            logger.warning(
                "Anyone who can reach %s can use the model, and read any corpus. Set --api_key.", config.host
            )
        service = _load(config, stack, track)
        options = uvicorn.Config(
            build_app(service, api_key, hosts),
            http=WatchedConnection,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
        )
        server = uvicorn.Server(options)
        thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
        thread.start()
        try:
            yield RunningServer(
                f"http://{f'[{address}]' if ':' in address else address}:{port}/v1", service, server, thread
            )
        finally:
            server.should_exit = True
            thread.join(1 if server.force_exit else None)


def _listen(host: str, port: int) -> socket.socket:
    """Take the port before the model loads. A client that comes early waits until the server is ready."""
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, TypeError) as error:
        raise InputError(
            f"cannot listen on {host}, port {port}: {summarise(error)}.\nGive another --host or --port."
        ) from None


def _load(config: ServeConfig, stack: ExitStack, track: Track) -> Service:
    retriever = None
    if config.corpus:
        opened, passages, are_documents = open_with_texts(
            config.model, config.load, config.corpus, "document", config.texts, track
        )
        corpus, engine = SearchCorpus(config.corpus, list(passages)), Engine(opened, track)
        retriever = Retriever(
            engine, corpus, choose_retrieval(config.sources.retrieval, are_documents), config.sources.num_sources
        )
        retriever.hold_index(track)
    else:
        engine = Engine(open_model(config.model, config.load), track)
    scheduler = stack.enter_context(Scheduler(engine, config.batching)) if engine.has_head else None
    if scheduler:
        logger.info(
            "KV cache: %s tokens, for up to %d replies at a time.",
            f"{scheduler.capacity:,}",
            config.batching.max_running,
        )
    name = config.served_model_name or Path(config.model).expanduser().absolute().name
    template, thread = find_response_template(engine.opened.tokenizer), stack.enter_context(ThreadPoolExecutor(1))
    return Service(name, config, engine, scheduler, retriever, template, thread)
