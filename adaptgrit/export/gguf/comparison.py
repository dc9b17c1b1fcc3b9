"""Compares what llama-server gives with what the merged model gives in transformers."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from adaptgrit.config.embedding import EmbeddingSpec
from adaptgrit.dataset import builtin
from adaptgrit.dataset.batching.packing import pack
from adaptgrit.dataset.examples import Conversation
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.errors import RunError
from adaptgrit.export.gguf.llama_server import Post
from adaptgrit.export.gguf.presets import CHAT, EMBED
from adaptgrit.model.grit import GritModel

_QUERIES = ("Why does my bread rise?", "How are lost cards replaced?")
_LINES = "Opening hours\n\n- Monday: closed\n- Tuesday to Friday: 9 to 17\n\nCall us on weekends.\n"
_CHATS = (
    [{"role": "user", "content": "Why does bread rise?"}],
    [
        {"role": "system", "content": "Answer in one sentence."},
        {"role": "user", "content": "Name a river in Spain."},
        {"role": "assistant", "content": "The Ebro is one."},
        {"role": "user", "content": "And one in Italy?"},
    ],
)
_REPLY_TOKENS, _NUM_LIKELIEST, _LONG_TEXT_TOKENS = 12, 20, 512


@dataclass(frozen=True)
class Reference:
    """The merged model, loaded by stock transformers, with the tokenizer and the prompts of its training."""

    model: GritModel
    encoder: Encoder
    embedding: EmbeddingSpec
    prompts: dict[str, str]

    def chat_prompts(self) -> list[list[int]]:
        return [self.encoder.encode_prompt(Conversation(tuple(messages))) for messages in _CHATS]


@torch.no_grad()
def compare_vectors(post: Post, reference: Reference) -> dict[str, float]:
    """Return the lowest cosine for each kind of text. As a client must, this puts any prompt before the text itself."""
    encoder, limits = (
        reference.encoder,
        {"query": reference.embedding.query_max_len, "document": reference.embedding.passage_max_len},
    )
    kinds = {
        "short queries": ("query", _QUERIES),
        "text with newlines": ("document", (_LINES,)),
        "long text": ("document", (" ".join(builtin.general_texts()[-1].split()),)),
    }
    cosines = {}
    for kind, (role, texts) in kinds.items():
        prompt, limit = reference.prompts[role], min(limits[role], _LONG_TEXT_TOKENS)
        # llama.cpp truncates nothing.
        whole = [_shortened(encoder, prompt, text, limit) for text in texts]
        tokens = [encoder.encode_prefixed(prompt, text, limit, takes_any=True).tokens for text in whole]
        found = post("/v1/embeddings", {"model": EMBED, "input": [prompt + text for text in whole]})["data"]
        vectors = torch.tensor([each["embedding"] for each in found], dtype=torch.float32)
        expected = reference.model(pack(tokens, reference.model.device), "embed")
        cosines[kind] = F.cosine_similarity(vectors, expected).nan_to_num(0).min().item()
    return cosines


@torch.no_grad()
def compare_chat(post: Post, reference: Reference) -> dict[str, float]:
    """Along llama.cpp's greedy replies, return how often its token is ours, and the mean KL divergence from ours.

    Raise `RunError` if its chat template or its tokenizer gives another prompt.
    """
    agreements: list[bool] = []
    divergences: list[float] = []
    for messages, prompt in zip(_CHATS, reference.chat_prompts(), strict=True):
        text = post("/apply-template", {"model": CHAT, "messages": messages})["prompt"]
        if (ids := post("/tokenize", {"model": CHAT, "content": text, "add_special": True})["tokens"]) != prompt:
            raise RunError(
                f"llama.cpp turns a chat into other tokens than training did ({len(ids)} against {len(prompt)})"
            )
        options = {"n_predict": _REPLY_TOKENS, "n_probs": _NUM_LIKELIEST, "temperature": 0, "cache_prompt": False}
        steps = post("/completion", {"model": CHAT, "prompt": prompt, "return_tokens": True, **options})
        reply, by_step = steps["tokens"], steps["completion_probabilities"]
        batch = pack([Tokens.masked_from(prompt + reply[:-1], 0)], reference.model.device)
        with reference.model.precise_logits():
            logits = reference.model.stock_logits(batch)[len(prompt) - 1 :]
        agreements += (logits.argmax(1) == torch.tensor(reply)).tolist()
        # A token that holds part of a character has no entry, so only the steps before it line up.
        for token, step, row in zip(reply, by_step, logits.double().softmax(1), strict=False):
            if step["id"] != token:
                break
            divergences.append(_divergence(row, step["top_logprobs"]))
    return {
        "same token": sum(agreements) / len(agreements),
        "KL divergence": sum(divergences) / len(divergences) if divergences else float("nan"),
    }


def _divergence(ours: torch.Tensor, likeliest: list[dict[str, Any]]) -> float:
    """Return KL(ours || theirs) over their likeliest tokens, with all the other tokens as one."""
    own = ours[[each["id"] for each in likeliest]]
    theirs = torch.tensor([each["logprob"] for each in likeliest], dtype=torch.float64).exp()
    own, theirs = (torch.cat([each, (1 - each.sum())[None]]).clamp_min(1e-7) for each in (own, theirs))
    return (own * (own / theirs).log()).sum().clamp_min(0).item()


def _shortened(encoder: Encoder, prompt: str, text: str, limit: int) -> str:
    while (excess := encoder.encode_prefixed(prompt, text, limit, takes_any=True).full_length - limit) > 0:
        text = text[: -max(1, excess)]
    return text
