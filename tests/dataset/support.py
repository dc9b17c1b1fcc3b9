"""Rows, file forms and tokenizers for the tests of the data layer."""

import csv
import functools
import gzip
import io
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from adaptgrit.config.settings import ReadingConfig
from adaptgrit.dataset.examples import Conversation
from adaptgrit.dataset.layouts.detection import LayoutReader, hinted_rows
from adaptgrit.dataset.readers.source import FileSource, ReadOptions
from adaptgrit.dataset.summary import Summary
from adaptgrit.dataset.tokenization.chat import built_in_templates
from adaptgrit.dataset.tokenization.encoding import Encoder
from tests.support import tiny

TRL_TEMPLATES = built_in_templates()["qwen3"].parent
# How Llama 3 and Qwen split a text before merging. Unlike GPT-2, they keep a run of newlines together.
WORD_PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **details):
    return {"role": "assistant", "content": content, **details}


def system(content):
    return {"role": "system", "content": content}


def chat(*turns):
    return {"messages": [(assistant if number % 2 else user)(turn) for number, turn in enumerate(turns)]}


def pair(query, positive, *negatives):
    return {"query": query, "pos": [positive], "neg": list(negatives)}


def numbered_pairs(count, prefix=""):
    return [pair(f"{prefix}q{number}", f"{prefix}p{number}") for number in range(count)]


def numbered_chats(count, prefix=""):
    return [chat("why", f"{prefix}{number}") for number in range(count)]


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_table(rows, delimiter=",", spell=json.dumps):
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for row in rows for name in row}), delimiter=delimiter)
    writer.writeheader()
    writer.writerows({name: v if isinstance(v, str) else spell(v) for name, v in row.items()} for row in rows)
    return text.getvalue()


def as_columnar(rows, open_writer):
    table, sink = pa.Table.from_struct_array(pa.array(rows)), io.BytesIO()
    with open_writer(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


# From a file's name to its bytes.
FORMS = {
    "rows.jsonl": lambda rows: as_jsonl(rows).encode(),
    "rows.json": lambda rows: json.dumps(rows).encode(),
    "indented.json": lambda rows: json.dumps(rows, indent=2).encode(),
    "lines.json": lambda rows: as_jsonl(rows).encode(),
    "array.jsonl": lambda rows: json.dumps(rows).encode(),
    "no_suffix": lambda rows: as_jsonl(rows).encode(),
    "rows.csv": lambda rows: as_table(rows).encode(),
    "pandas.csv": lambda rows: as_table(rows, spell=repr).encode(),
    "rows.tsv": lambda rows: as_table(rows, "\t").encode(),
    "rows.parquet": lambda rows: as_columnar(rows, pq.ParquetWriter),
    "file.arrow": lambda rows: as_columnar(rows, pa.ipc.new_file),
    "stream.arrow": lambda rows: as_columnar(rows, pa.ipc.new_stream),
}
FORMS |= {f"{name}.gz": lambda rows, form=form: gzip.compress(form(rows)) for name, form in FORMS.items()}


def read_examples(path, mode="auto", reads_scores=False, **flags):
    """A file's examples in the standard layouts, without a tokenizer."""
    reader = LayoutReader(mode, ReadingConfig(**flags), reads_scores)
    rows = hinted_rows(FileSource(str(path), Path(path), ReadOptions(reader.score_header)), reader)
    return [example.to_json() for row in rows for example in reader.read_examples(row, Summary())]


def template_text(name):
    return (TRL_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def build_metaspace_tokenizer(special_tokens, prepend_scheme="first"):
    """As Llama 2's and Mistral's are: a space opens a word, and other characters fall back to bytes."""
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    merges = list({(f"▁{word[:end]}", word[end]): None for word in tiny.WORDS for end in range(len(word))})
    vocabulary = {piece: number for number, piece in enumerate(pieces + ["".join(merge) for merge in merges])}
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    backend.decoder = decoders.Sequence([decoders.Replace(Regex("^▁"), " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(list(special_tokens))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|endoftext|>", add_bos_token=True
    )


@functools.cache
def encoder_for(template, kind="bytes"):
    """With a tokenizer that adds BOS and holds the template's markers as special tokens, as the model's own would."""
    markers = re.findall(r"<[|\uff5c][^<>\s'\"]*>|<\w+\|>|<(?:start|end)_of_\w+>", template)
    special = list(dict.fromkeys([*tiny.SPECIAL_TOKENS, *markers]))
    if kind == "bytes":
        tokenizer = tiny.build_tokenizer(special_tokens=special)
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(WORD_PATTERN), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    else:
        tokenizer = build_metaspace_tokenizer(special, kind)
    return tokenizer, Encoder(tokenizer, template, pools_eos=False)


def encode_chat(encoder, messages, tools=(), limit=10_000):
    return [item.tokens for item in encoder.encode_supervised(Conversation(tuple(messages), tuple(tools)), limit)]


def reply_spans(tokens):
    edges = [
        index for index, pair in enumerate(zip([0, *tokens.mask], [*tokens.mask, 0], strict=True)) if sum(pair) == 1
    ]
    return list(zip(edges[::2], edges[1::2], strict=True))


def decode(encoder, ids):
    return encoder.backend.decode(ids.tolist(), skip_special_tokens=False)


def replies(encoder, sequences):
    """The text of each run of marked tokens."""
    return [decode(encoder, tokens.ids[start:end]) for tokens in sequences for start, end in reply_spans(tokens)]
