"""Only the opening of a huge text is tokenised, and it gives the stock tokenizer's tokens for the whole."""

import random

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import adaptgrit
from adaptgrit.dataset.examples import Completion, Text
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.utils.errors import InputError
from tests.dataset.support import assistant, encode_chat, encoder_for, pair, user
from tests.support import tiny

HUGE = tiny.sentence(random.Random(0), 110_000, 110_000)


@pytest.fixture
def sizes(monkeypatch):
    """The number of characters in each text that a new encoder tokenises."""
    found, build = [], Encoder.__init__

    class Counting:
        def __init__(self, backend):
            self._backend = backend

        def __getattr__(self, name):
            return getattr(self._backend, name)

        def encode(self, text, **options):
            found.append(len(text))
            return self._backend.encode(text, **options)

    def build_counting(encoder, *arguments, **options):
        build(encoder, *arguments, **options)
        encoder.backend = Counting(encoder.backend)

    monkeypatch.setattr(Encoder, "__init__", build_counting)
    return found


@pytest.mark.parametrize("kind", ["bytes", "first"])
def test_passages_completions_and_chats(kind, sizes):
    tokenizer, _ = encoder_for(tiny.CHATML, kind)
    encoder = Encoder(tokenizer, tiny.CHATML, pools_eos=False)
    whole = tokenizer(f"why\n{HUGE}")["input_ids"]
    passage = encoder.encode_text(Text(HUGE, "why"), 500)
    assert passage.tokens.ids.tolist() == whole[:500]
    assert passage.full_length == pytest.approx(len(whole), rel=0.02)

    (completion,) = encoder.encode_supervised(Completion("why", f"\n{HUGE}"), 500)
    assert completion.tokens.ids.tolist() == whole[:500]
    assert completion.tokens.mask.sum() == 500 - len(tokenizer("why")["input_ids"])

    messages = [user("why"), assistant(HUGE)]
    (chat,) = encode_chat(encoder, messages, limit=500)
    assert chat.ids.tolist() == tokenizer.apply_chat_template(messages, chat_template=tiny.CHATML)["input_ids"][:500]
    prompt = tokenizer.apply_chat_template(messages[:1], chat_template=tiny.CHATML, add_generation_prompt=True)
    assert chat.mask.sum() == 500 - len(prompt["input_ids"])
    assert max(sizes) < len(HUGE) / 2


def test_a_limit_beyond_the_first_opening_takes_a_longer_one():
    tokenizer, encoder = encoder_for(tiny.CHATML)
    assert encoder.encode_text(Text(HUGE), 40_000).tokens.ids.tolist() == tokenizer(HUGE)["input_ids"][:40_000]


def test_a_unigram_word_is_never_cut_since_its_end_can_decide_its_start():
    # An odd run of letters opens with the piece that only the start of a word has.
    backend = Tokenizer(models.Unigram([("</s>", 0.0), ("▁", -1.0), ("▁a", -2.0), ("aa", -1.0), ("a", -50.0)], 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokens = Encoder(tokenizer, "", pools_eos=False).encode_text(Text("a" * 530_001), 3).tokens
    assert tokenizer.convert_ids_to_tokens(tokens.ids) == ["▁a", "aa", "aa"]


def test_the_report_says_that_a_length_is_estimated(cli, weightless, write, sizes):
    path = write("rows.jsonl", [pair("q", HUGE, "n")])
    assert "1 too long to count" in " ".join(cli("data", model=weightless, train_data=path)[1].split())
    assert max(sizes) < len(HUGE) / 2


def test_embed_ask_and_generate(llama, write, sizes):
    model = adaptgrit.load(llama)
    np.testing.assert_array_equal(model.encode(HUGE), model.encode(HUGE[:10_000]))
    (source,) = adaptgrit.ask(llama, write("corpus.txt", HUGE), "why", max_new_tokens=1)["sources"]
    assert source["truncated"]
    assert HUGE.startswith(source["text"])
    with pytest.raises(InputError, match="Shorten it"):
        model.generate(HUGE)
    assert max(sizes) < len(HUGE) / 2
