"""The tokens of embedded texts and of raw completions."""

import pytest
from tokenizers import processors

from adaptgrit.dataset.examples import Completion, Text
from adaptgrit.dataset.tokenization.encoding import Encoder
from tests.dataset.support import build_metaspace_tokenizer, decode, pair, replies
from tests.support import tiny


def adding_eos():
    tokenizer = tiny.build_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A <|endoftext|>", special_tokens=[("<s>", 1), ("<|endoftext|>", 0)]
    )
    return tokenizer


TOKENIZERS = {
    "bos": tiny.build_tokenizer,
    "bare": lambda: tiny.build_tokenizer(adds_bos=False),
    "bos and eos": adding_eos,
    "metaspace": lambda: build_metaspace_tokenizer(tiny.SPECIAL_TOKENS),
}


@pytest.fixture(scope="module", params=TOKENIZERS)
def tokenizer(request):
    return TOKENIZERS[request.param]()


@pytest.mark.parametrize("limit", [4, 100])
def test_a_text_is_the_default_encoding_with_every_token_pooled(tokenizer, limit):
    text = "the root needs water daily"
    encoded = Encoder(tokenizer, "", pools_eos=False).encode_text(Text(text), limit)
    assert encoded.tokens.ids.tolist() == tokenizer(text, truncation=True, max_length=limit)["input_ids"]
    assert encoded.tokens.mask.all()
    assert encoded.full_length == len(tokenizer(text)["input_ids"])


def test_an_instruction_is_read_but_not_pooled(tokenizer):
    encoder = Encoder(tokenizer, "", pools_eos=False)
    tokens = encoder.encode_text(Text("the root", "Find it:"), 100).tokens
    assert tokens.ids.tolist() == tokenizer("Find it:\nthe root")["input_ids"]
    assert tokenizer.decode(tokens.ids[tokens.mask], skip_special_tokens=True) == "the root"
    assert not tokens.mask[0]


@pytest.mark.parametrize("limit", [4, 100])
def test_lasttoken_pools_one_eos_that_survives_the_cut(tokenizer, limit):
    tokens = Encoder(tokenizer, "", pools_eos=True).encode_text(Text("the root needs water daily"), limit).tokens
    assert (tokens.ids == tokenizer.eos_token_id).nonzero()[0].tolist() == [len(tokens) - 1]
    assert tokens.mask[-1]
    assert len(tokens) <= limit


def test_instruction_flags_serve_texts_that_have_none(job_of):
    job = job_of([pair(["own", "q"], "p"), pair("r", "s")], query_instruction="ask", passage_instruction="tell")
    batch, encoder = job.schedule.batch(1).batches["contrastive"], job.data.encoder
    texts = {decode(encoder, tokens.ids) for tokens in batch.queries + batch.passages}
    assert texts == {"<s>own\nq", "<s>ask\nr", "<s>tell\np", "<s>tell\ns"}


@pytest.mark.parametrize(("pools", "pooled"), [(False, "the root"), (True, "<s>ask:the root")])
def test_the_separator_and_the_pooling_of_instructions_can_be_chosen(pools, pooled, job_of):
    job = job_of([pair(["ask", "the root"], "p")], instruction_separator=":", pool_instruction=pools)
    (query,), encoder = job.schedule.batch(1).batches["contrastive"].queries, job.data.encoder
    assert (decode(encoder, query.ids), replies(encoder, [query])) == ("<s>ask:the root", [pooled])


def test_a_text_that_merges_into_its_instruction_is_refused_unless_that_is_pooled(refused, preview, write):
    path = write("rows.jsonl", [pair(["ask", "the"], "p", "n")])
    assert 'the text "the" has no token of its own to pool' in refused(path, instruction_separator=" ")
    assert preview(path, instruction_separator=" ", pool_instruction=True)["sources"][0]["pairs"] == 1


@pytest.mark.parametrize(
    ("example", "whole", "supervised"),
    [
        (Completion("why:", " the root"), "<s>why: the root<|endoftext|>", " the root<|endoftext|>"),
        (Completion("why: ", "the root"), "<s>why: the root<|endoftext|>", " the root<|endoftext|>"),
        (Completion(None, "the root"), "<s>the root<|endoftext|>", "the root<|endoftext|>"),
        (Completion(None, "<s>the root<|endoftext|>"), "<s>the root<|endoftext|>", "the root<|endoftext|>"),
        (Completion(None, "the root<|endoftext|>\n"), "<s>the root<|endoftext|>", "the root<|endoftext|>"),
        (Completion("why:", " so<|endoftext|> \n"), "<s>why: so<|endoftext|>", " so<|endoftext|>"),
    ],
)
def test_raw_text_gets_one_bos_one_eos_and_no_template(example, whole, supervised):
    encoder = Encoder(tiny.build_tokenizer(), tiny.CHATML, pools_eos=False)
    (encoded,) = encoder.encode_supervised(example, 100)
    assert decode(encoder, encoded.tokens.ids) == whole
    assert replies(encoder, [encoded.tokens]) == [supervised]


def test_a_cut_reply_is_not_taught_to_end_there():
    encoder = Encoder(tiny.build_tokenizer(), "", pools_eos=False)
    (encoded,) = encoder.encode_supervised(Completion(" why", " the root needs water"), 4)
    assert replies(encoder, [encoded.tokens]) == [" the root"]
    assert encoded.full_length == 7
