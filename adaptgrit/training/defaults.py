"""Resolves the settings that depend on the data: the mode, batch sizes, epochs and retention.

None of them looks at memory or at the number of processes, so the same command trains the same model anywhere.
"""

import logging
import math
import statistics
from collections.abc import Mapping, Sequence

from adaptgrit.config.flags import flatten, with_values
from adaptgrit.config.settings import FULL_BATCH_SIZE, TrainConfig
from adaptgrit.dataset.corpus import Corpus, Kind
from adaptgrit.dataset.loading import MAX_RETENTION_CHATS, Data, load_retention_chats
from adaptgrit.dataset.samplers import PairSampler, Schedule
from adaptgrit.dataset.tokenization.chat import own_template
from adaptgrit.dataset.tokenization.default_system import without_default_system
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.model.base.pretrained import BaseModel
from adaptgrit.objectives.base import Objective
from adaptgrit.objectives.contrastive import Contrastive
from adaptgrit.objectives.registry import enabled_objectives
from adaptgrit.objectives.retention import MAX_CHATS_PER_STEP, CachedChats, Retention
from adaptgrit.utils.errors import InputError

logger = logging.getLogger(__name__)

# A batch is halved until an epoch has this many steps. Pairs stop sooner, since a batch holds their negatives.
_WANTED_STEPS = 40
_SMALLEST_BATCH: dict[Kind, int] = {"pairs": 16, "conversations": 4}
# A run that would still be shorter than this takes more epochs.
_FEWEST_STEPS, _MOST_EPOCHS = 20, 3
# By --mode, chosen on validation rows. More keeps more of the chat, and slows the learning of the user's own rows.
_RETENTION_WEIGHTS = {"unified": 2.5, "embedding": 0.75, "generative": 0.35}
# Retention's chats have about this share of a step's other tokens.
_RETENTION_SHARE = 0.07
# Under the unified mode's high weight, fewer chats give too noisy a gradient. To have them, the share may grow to this.
_FEWEST_UNIFIED_CHATS, _LARGEST_RETENTION_SHARE = 3, 0.35
_NUM_STEPS_SAMPLED = 4
# Spans have been measured to help on small data only.
_SPANS_PER_PASSAGE, _MOST_PAIRS_WITH_SPANS = 4, 20_000


def choose_defaults(
    requested: TrainConfig, base: BaseModel, data: Data, stored_chats: CachedChats | None
) -> tuple[TrainConfig, CachedChats]:
    """Return the resolved settings, and the chats of retention. A resumed run brings those as `stored_chats`."""
    config = with_values(requested, mode=_resolve_mode(requested.objective.mode, data.train))
    if data.sources.held_out:
        _check_held_out(data.held_out, config)
    config = _with_batch_sizes(config, data.train)
    if config.objective.spans_per_passage is None:
        has_few_pairs = 0 < data.train.count("pairs") <= _MOST_PAIRS_WITH_SPANS
        config = with_values(config, spans_per_passage=_SPANS_PER_PASSAGE if has_few_pairs else 0)
    _, own_steps = schedule_objectives(with_values(config, retention_weight=0.0, retention_data=()), data.train)
    if config.optimizer.num_train_epochs is None:
        config = with_values(config, num_train_epochs=_default_epochs(requested, own_steps.steps_per_epoch))

    config = with_retention_weight(config, chats_in(base, data.encoder.template))
    if not config.retention.retention_weight:
        return config, CachedChats()
    # Behind the message of --system, retention would hold back the behaviour that it asks for.
    template = without_default_system(data.encoder.template)
    # Chats begin with no sink token, so one tokenisation serves whichever the run ends up with.
    encoder = Encoder.for_objective(base.tokenizer, template, config.objective, None)
    chats = stored_chats or CachedChats(load_retention_chats(data.sources, requested, encoder))
    if not chats.sequences:
        _refuse_retention_without_chats(requested)
        config = with_values(config, retention_weight=0.0)
    elif not config.retention.retention_batch_size:
        size = _default_retention_batch_size(config.objective.mode, own_steps, chats.sequences)
        config = with_values(config, retention_batch_size=size)
    return config, chats


def schedule_objectives(
    config: TrainConfig, corpus: Corpus, chats: CachedChats | None = None
) -> tuple[dict[str, Objective], Schedule]:
    """Return the objectives that have examples, and their steps. `chats` are those of retention."""
    enabled = enabled_objectives(config)
    retention = enabled.get(Retention.name)
    if chats and isinstance(retention, Retention):
        retention.chats = chats
    schedule = Schedule({name: each.sampler(corpus) for name, each in enabled.items()}, config.optimizer)
    return {name: enabled[name] for name in schedule.samplers}, schedule


def _resolve_mode(mode: str, corpus: Corpus) -> str:
    has_pairs, has_conversations = corpus.count("pairs") > 0, corpus.count("conversations") > 0
    found = "unified" if has_pairs and has_conversations else "embedding" if has_pairs else "generative"
    dropped = sorted({reason for part in corpus.parts for reason in part.store.summary.dropped})
    why = f" (rows left out: {'; '.join(dropped)})" if dropped else ""
    too_short = not has_conversations and any(part.store.summary.num_too_long for part in corpus.parts)
    if too_short or not (has_pairs or has_conversations):
        remedy = "Raise --generative_max_len" if too_short else "Give other --train_data, or leave --mode out"
        raise InputError(f"no {'conversation' if too_short else 'row'} is left to train on{why}.\n{remedy}.")
    if mode not in ("auto", found):
        absent = "conversations" if has_pairs else "retrieval pairs"
        raise InputError(
            f"--mode {mode} needs {absent}, and --train_data has none{why}.\nAdd some, or leave --mode out."
        )
    return found


def _check_held_out(corpus: Corpus, config: TrainConfig) -> None:
    objective = config.objective
    if not ((objective.embeds and corpus.count("pairs")) or (objective.generates and corpus.count("conversations"))):
        raise InputError(
            f"--eval_data has no rows that can score a run of mode {objective.mode}.\n"
            "Give held-out rows of the kind that is trained, or leave the flag out."
        )


def _refuse_retention_without_chats(requested: TrainConfig) -> None:
    """Refuse if retention was asked for. Under auto the run goes without, and `log_choices` says so."""
    if requested.retention.retention_data:
        raise InputError(
            "--retention_data has no conversation with a reply within --generative_max_len.\n"
            'Give rows with "messages", or raise that limit.'
        )
    if requested.retention.retention_weight:
        raise InputError(
            "retention has no chats: the template refuses the built-in ones, or --generative_max_len cuts off their "
            "replies.\nGive --retention_data, or leave --retention_weight out."
        )


def with_earlier_choices(config: TrainConfig, earlier: TrainConfig) -> TrainConfig:
    """Give a run that is resumed or restarted what it chose when it began, for each of these flags that is on auto."""
    names = ["learning_rate", "batch_size", "num_train_epochs", "retention_weight", "retention_batch_size"]
    names.append("spans_per_passage")
    if not config.batch.batch_size:
        names.append("generative_batch_size")
    given, chosen = flatten(config), flatten(earlier)
    return with_values(config, **{name: chosen[name] for name in names if given[name] is None})


def _with_batch_sizes(config: TrainConfig, corpus: Corpus) -> TrainConfig:
    """Choose a batch size for each objective, unless --batch_size gives one for all. The mode must be resolved."""
    if config.batch.batch_size:
        return config
    for_chats = config.batch.generative_batch_size or _batch_size_for(corpus, "conversations")
    if not config.objective.embeds:
        return with_values(config, batch_size=for_chats)
    for_pairs = _batch_size_for(corpus, "pairs")
    if config.objective.generates and for_chats != for_pairs:
        return with_values(config, batch_size=for_pairs, generative_batch_size=for_chats)
    return with_values(config, batch_size=for_pairs)


def _batch_size_for(corpus: Corpus, kind: Kind) -> int:
    num_examples = sum(len(part.examples(kind)) * part.weight for part in corpus.parts)
    size = FULL_BATCH_SIZE
    while size > _SMALLEST_BATCH[kind] and num_examples < _WANTED_STEPS * size:
        size //= 2
    return size


def _default_epochs(requested: TrainConfig, steps_per_epoch: int) -> float:
    """Return the number of epochs of a run that is given none. It is one if --batch_size or --max_steps is given."""
    if requested.batch.batch_size or requested.optimizer.max_steps:
        return 1.0
    return float(min(_MOST_EPOCHS, math.ceil(_FEWEST_STEPS / steps_per_epoch)))


def chats_in(base: BaseModel, template: str | None = None) -> bool:
    """Whether the base has a chat template and, if a run's `template` is given, whether that is the same one.

    In any other format the base has no conversation to keep, and holding it to its guesses would stop it learning one.
    """
    own = without_default_system(own_template(base.tokenizer))
    return bool(own) and (template is None or without_default_system(template) == own)


def with_retention_weight(config: TrainConfig, base_chats: bool) -> TrainConfig:
    """Resolve --retention_weight auto: on for a base that chats in the run's template, or with --retention_data."""
    if config.retention.retention_weight is not None:
        return config
    if not (base_chats or config.retention.retention_data):
        return with_values(config, retention_weight=0.0)
    mode = "unified" if config.objective.mode == "auto" else config.objective.mode
    return with_values(config, retention_weight=_RETENTION_WEIGHTS[mode])


def _default_retention_batch_size(mode: str, schedule: Schedule, chats: Sequence[Tokens]) -> int:
    """Return how many of the `chats` a step can afford beside the batches of this schedule."""
    step_tokens = statistics.mean(schedule.batch(step + 1).num_tokens for step in range(_NUM_STEPS_SAMPLED))
    step_in_chats = step_tokens / statistics.mean(map(len, chats))
    affordable = int(_RETENTION_SHARE * step_in_chats)
    if mode == "unified":
        affordable = max(affordable, min(_FEWEST_UNIFIED_CHATS, int(_LARGEST_RETENTION_SHARE * step_in_chats)))
    return max(1, min(affordable, MAX_CHATS_PER_STEP, len(chats)))


def log_choices(
    requested: TrainConfig,
    config: TrainConfig,
    base: BaseModel,
    objectives: Mapping[str, Objective],
    schedule: Schedule,
) -> None:
    """Say what was chosen for the settings that the user left open."""
    batch, retention = config.batch, config.retention
    if not requested.batch.batch_size:
        sizes = [f"{batch.pairs_per_step} pairs"] if config.objective.embeds else []
        if config.objective.generates:
            sizes.append(f"{batch.conversations_per_step} conversations")
        epochs = config.optimizer.num_train_epochs
        longer = f", for {epochs:g} epochs" if requested.optimizer.num_train_epochs is None and epochs != 1 else ""
        logger.info("For this much data, a step takes %s%s. --batch_size sets that.", " and ".join(sizes), longer)
    pairs = schedule.samplers.get(Contrastive.name)
    if requested.objective.spans_per_passage is None and isinstance(pairs, PairSampler) and pairs.batch(1).spans:
        count = config.objective.spans_per_passage
        logger.info("Each long passage also gives %d spans as queries. --spans_per_passage sets that.", count)
    objective = objectives.get(Retention.name)
    if isinstance(objective, Retention):
        logger.info(
            "Retention: a KL loss of weight %g keeps the model near its start on %s %s, %d a step.",
            retention.retention_weight,
            f"{len(objective.chats.sequences):,}",
            f"chats of --retention_data (at most {MAX_RETENTION_CHATS:,} are drawn)"
            if retention.retention_data
            else "built-in chats",
            retention.retention_batch_size,
        )
    elif requested.retention.retention_weight is None and chats_in(base):
        logger.info(
            "Retention is off, since the base cannot be given the built-in chats in its own template, within "
            "--generative_max_len. --retention_data gives it other chats, in any template."
        )
