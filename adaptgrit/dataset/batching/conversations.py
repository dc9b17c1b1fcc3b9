"""Samples each step's conversations."""

from dataclasses import dataclass

from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.batching.order import BatchCycle
from adaptgrit.dataset.batching.schedule import Sampler
from adaptgrit.dataset.corpus import Corpus
from adaptgrit.dataset.tokenization.tokens import Tokens


@dataclass(frozen=True)
class ConversationBatch:
    """One step's conversations. A chat template that rewrites earlier turns makes several sequences of one."""

    sequences: list[Tokens]
    num_conversations: int

    @property
    def counts(self) -> tuple[int, ...]:
        return (len(self.sequences),)


class ConversationSampler(Sampler):
    def __init__(self, corpus: Corpus, config: TrainConfig) -> None:
        batch_size = config.batch.conversations_per_step
        self._corpus, self._conversations = corpus, BatchCycle(corpus, "conversations", batch_size, True, config)
        self.steps_per_epoch = self._conversations.num_batches

    def batch(self, step: int) -> ConversationBatch:
        sequences, examples = [], self._conversations.batch(step - 1)
        for number, example in examples:
            part = self._corpus.parts[number]
            sequences += part.store.read_example(part.conversations[example])
        return ConversationBatch(sequences, len(examples))
