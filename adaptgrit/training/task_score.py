"""--match during a run: the model in training replies to held-out rows, and the task's scorer judges the replies."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from adaptgrit.config.settings import RunConfig
from adaptgrit.dataset.corpus import Corpus
from adaptgrit.dataset.examples import Pair
from adaptgrit.dataset.layouts.detection import hinted_rows
from adaptgrit.dataset.loading import Data
from adaptgrit.dataset.readers.source import combine_fingerprints
from adaptgrit.dataset.reading import LocatedExample
from adaptgrit.dataset.summary import Summary
from adaptgrit.model.base.pretrained import BaseModel
from adaptgrit.objectives.sft import Sft
from adaptgrit.scoring.replies import Question, answer_in, encode_questions, generate_in_batches, score_replies
from adaptgrit.scoring.scorers import Scorer, count_confusions, scores_of
from adaptgrit.training.samples import ReportSampler
from adaptgrit.training.step import TrainModule

# Stands before the scorer's fingerprint, among those of the held-out rows.
SCORER_PREFIX = "match:"
_FEWEST_NEW_TOKENS = 16
_NUM_WRONG_KEPT = 24
# The report keeps the end of a prompt, where the question is, and the start of a reply.
_CHARACTERS_KEPT = 600


@dataclass(frozen=True)
class TaskEvaluator:
    scorer: Scorer
    questions: list[Question]
    max_new_tokens: int
    options: RunConfig

    @classmethod
    def of(cls, scorer: Scorer, corpus: Corpus, data: Data, base: BaseModel, options: RunConfig) -> Self:
        """Read the corpus's conversations again as text. Raise `InputError` for one that cannot be scored."""
        questions = encode_questions(list(_conversations_of(corpus, data)), data.encoder, base.max_positions, scorer)
        # A row's tokens after its prompt include any reasoning, unless the row was truncated.
        entries = [(part, entry) for part in corpus.parts for entry in part.conversations]
        longest = max(
            max(
                int(part.store.sequences["length"][entry["first"] + entry["count"] - 1]) - len(question.ids),
                len(data.encoder.tokenise(question.reference.text)),
            )
            for (part, entry), question in zip(entries, questions, strict=True)
        )
        return cls(scorer, questions, options.max_new_tokens or max(_FEWEST_NEW_TOKENS, 2 * longest), options)

    @property
    def fingerprint(self) -> str:
        """Scores can be compared only while this stays the same."""
        return SCORER_PREFIX + combine_fingerprints(self.scorer.identity, self.options.max_new_tokens)

    def evaluate(self, module: TrainModule, sampler: ReportSampler) -> list[dict[str, Any]]:
        """Return each row's prompt, reply, reference and metrics. All ranks generate, and only the main one scores."""
        world, model, prompts = module.world, module.model, [question.ids for question in self.questions]
        own = world.local_share([len(ids) for ids in prompts])

        def generate(batch: list[list[int]]) -> list[list[int]]:
            world.raise_if_aborted()
            room = (sampler.base.max_positions or 2**62) - max(map(len, batch))
            return sampler.continue_greedily(model, batch, min(self.max_new_tokens, room))

        def attempt() -> list[list[Any]]:
            max_tokens = module.memory.generation_tokens(Sft.name)
            with module.holding_factors():
                replies = generate_in_batches(
                    generate, [prompts[index] for index in own], self.max_new_tokens, max_tokens
                )
            return world.gather(list(zip(own, replies, strict=True)))

        by_row = dict(pair for of_rank in module.memory.retrying(attempt, "evaluation") for pair in of_rank)
        if not world.is_main:
            return []
        texts = [answer_in(by_row[index], sampler.data.encoder, ids) for index, ids in enumerate(prompts)]
        rows = score_replies(self.questions, texts, self.scorer)
        return [row | {"is_cut": len(by_row[index]) >= self.max_new_tokens} for index, row in enumerate(rows)]

    def summarise(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """Return what samples.json keeps of `evaluate`'s rows: the main metric by row, and the worst replies."""
        metric, criterion = self.scorer.metrics[0], self.options.criterion
        sign = criterion.sign if criterion.metric == metric else 1
        located = [question.row.location | row for question, row in zip(self.questions, rows, strict=True)]
        wrong = sorted((row for row in located if sign < 0 or row[metric] != 1), key=lambda row: sign * row[metric])
        return {
            "metric": metric,
            "sign": sign,
            "values": scores_of(rows)[metric].sums.tolist(),
            "num_cut": sum(row["is_cut"] for row in rows),
            "wrong": [_shortened(row) for row in wrong[:_NUM_WRONG_KEPT]],
            "confusions": count_confusions(rows) if self.scorer.match == "label" else [],
        }


def _shortened(row: dict[str, Any]) -> dict[str, Any]:
    prompt = row["prompt"] if len(row["prompt"]) <= _CHARACTERS_KEPT else f"… {row['prompt'][-_CHARACTERS_KEPT:]}"
    return row | {"prompt": prompt} | {key: row[key][:_CHARACTERS_KEPT] for key in ("reply", "reference")}


def _conversations_of(corpus: Corpus, data: Data) -> Iterator[LocatedExample]:
    """Yield the corpus's conversations in the order of its tables, with any distractors that they were given."""
    layouts = data.preparer.layouts
    for part in corpus.parts:
        entries = {int(entry["row"]): entry for entry in part.conversations}
        rows = hinted_rows(part.source, layouts)
        for number, row in zip(range(max(entries, default=-1) + 1), rows, strict=False):
            if number in entries:
                context, examples = layouts.read_row(row, Summary())
                [example] = [each for each in examples if not isinstance(each, Pair)]
                place = f"{part.source.name}, {row.place}"
                yield LocatedExample(place, part.locate(entries[number]), example, context.grounded)
