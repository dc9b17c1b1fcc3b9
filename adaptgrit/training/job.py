"""A run's settings and tokenised data, which `train`, `plan` and `data` all prepare in the same way."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from adaptgrit.config.flags import with_values
from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.corpus import Corpus
from adaptgrit.dataset.loading import Data, Sources, load_data, load_retention_chats
from adaptgrit.dataset.readers.locate import absolute_entry
from adaptgrit.dataset.samplers import Schedule
from adaptgrit.dataset.tokenization.chat import absolute_template, resolve_template, with_terminator_replaced
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.dataset.tokenization.sink_token import choose_sink_token
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.model.base.architecture import short_name
from adaptgrit.model.base.pretrained import BaseModel
from adaptgrit.model.base.weights import StoredWeights, is_untrained
from adaptgrit.model.build import ModelSpec
from adaptgrit.model.defaults import adapt_to_base, sink_obstacle, sink_token_of_base
from adaptgrit.model.reference_outputs import encode_probes, encode_prompted_probes
from adaptgrit.objectives.base import Objective
from adaptgrit.objectives.registry import enabled_objectives
from adaptgrit.objectives.retention import CachedChats, Retention
from adaptgrit.runs.checkpoint import Checkpoint
from adaptgrit.training.defaults import (
    chats_in,
    default_epochs,
    default_retention_batch_size,
    log_choices,
    with_batch_sizes,
    with_earlier_choices,
    with_retention_weight,
)
from adaptgrit.training.heritage import Heritage, read_heritage
from adaptgrit.training.optimizer import default_learning_rate
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.progress import Track

logger = logging.getLogger(__name__)

# Each check reads the whole LM head.
_MAX_TOKENS_CHECKED = 32


@dataclass(frozen=True)
class Job:
    """`config` is resolved, but for the learning rate until the weights are at hand.

    `requested` still has the mode as given, which decides how rows are read.
    """

    config: TrainConfig
    requested: TrainConfig
    base: BaseModel
    sources: Sources
    data: Data
    # The objectives that have examples to train on, by name.
    objectives: dict[str, Objective]
    schedule: Schedule
    # The token that begins each embedded text. Under --attention_sink auto, the loaded model may yet go without it.
    sink_token: str | None
    heritage: Heritage
    # Why the run goes without a sink that it tried to keep.
    sink_failure: str | None = None

    @property
    def embeds(self) -> bool:
        """Whether the model embeds: by this run's training, or by an ancestor's."""
        return self.config.objective.embeds or self.heritage.lineage.inherits_embedding

    @property
    def template(self) -> str | None:
        """The chat template, if the run uses or sets one."""
        in_use = self.data.train.has_chats or self.config.data.chat_template or self.base.chat_template
        return self.data.preparer.encoder.template if in_use else None

    @property
    def is_quantised_here(self) -> bool:
        """Whether the run quantises a base that is stored in more bits."""
        return self.config.base.bits == 4 and not self.base.is_quantised

    @property
    def retention_fingerprints(self) -> list[str]:
        return [each.source.fingerprint() for each in self.sources.retention]

    def log_choices(self) -> None:
        retention = self.objectives.get(Retention.name)
        num_chats = len(retention.chats.sequences) if isinstance(retention, Retention) else 0
        log_choices(self.requested, self.config, self.base, num_chats)

    @property
    def probe_tokens(self) -> list[Tokens]:
        """The fixed texts on which checkpoints record the model's outputs."""
        return encode_probes(self.base.tokenizer, self.config.adapter.add_tokens, self.sink_token)

    @property
    def prompted_probe_tokens(self) -> list[Tokens]:
        if not self.embeds:
            return []
        limits = {"query": self.config.batch.query_max_len, "document": self.config.batch.passage_max_len}
        return encode_prompted_probes(self.data.preparer.encoder, self.prompts, limits)

    @property
    def stop_tokens(self) -> list[str]:
        """The tokens that training puts at the end of a reply, or of a tool call, and any that are inherited."""
        has_calls = any(part.store.summary.num_with_calls for part in self.data.train.parts)
        call_ends = [self.data.preparer.encoder.chat.call_terminator] if has_calls else []
        return list(dict.fromkeys([*self.reply_ends, *call_ends, *self.heritage.stop_tokens]))

    @property
    def reply_ends(self) -> list[str]:
        """The tokens that training puts at the end of a reply in words."""
        num_chats = sum(part.store.summary.num_chats for part in self.data.train.parts)
        num_raw = sum(len(part.store.conversations) for part in self.data.train.parts) - num_chats
        tokens = [self.data.preparer.encoder.chat.terminator] if num_chats else []
        return list(dict.fromkeys(tokens + ([self.base.tokenizer.eos_token] if num_raw else [])))

    @property
    def prompts(self) -> dict[str, str]:
        """The exported model's prompts: the instruction that all queries or documents share, or else the flag's."""
        objective = self.config.objective
        flags = {"query": objective.query_instruction, "passage": objective.passage_instruction}
        found = {role: self.data.train.shared_instruction(role) or flag for role, flag in flags.items()}
        prefixes = {role: self.data.preparer.encoder.prefix(text or "") for role, text in found.items()}
        return {"query": prefixes["query"], "document": prefixes["passage"]}


def prepare_job(
    config: TrainConfig, sources: Sources, base: BaseModel, track: Track, resumed: Checkpoint | None = None
) -> Job:
    """Resolve the settings against the base, make their paths absolute, and tokenise the data."""
    if resumed:
        config = with_earlier_choices(config, resumed.manifest.settings)
    if resumed and resumed.manifest.sink_failure and config.objective.attn == "auto":
        # The run may have turned to causal attention when its sink could not be kept.
        config = with_values(config, attn=resumed.manifest.settings.objective.attn)
    config = with_values(
        adapt_to_base(config, base),
        train_data=tuple(map(absolute_entry, config.data.train_data)),
        eval_data=tuple(map(absolute_entry, config.data.eval_data)),
        retention_data=tuple(map(absolute_entry, config.retention.retention_data)),
        chat_template=absolute_template(config.data.chat_template),
        init_from=config.adapter.init_from and str(Path(config.adapter.init_from).expanduser().absolute()),
    )
    heritage = read_heritage(config, base, resumed)
    template = resolve_template(config.data.chat_template, base.tokenizer)
    # The same template keeps any end-of-turn token that an earlier run had to replace in it.
    if (earlier := base.chat_template) and _differ_in_one_token(template, earlier, heritage.stop_tokens, base):
        template = earlier
    sink_token = sink_token_of_base(base)
    if not (sink_token or config.objective.attention_sink == "off" or sink_obstacle(config)):
        sink_token = choose_sink_token(base.tokenizer, template, config.objective.pooling_method == "lasttoken")
    job = _tokenise(config, sources, base, heritage, template, sink_token, track)
    # Only the rows tell whether a run of --mode auto embeds anything.
    return job if job.config.objective.embeds else replace(job, sink_token=sink_token_of_base(base))


def _differ_in_one_token(template: str, earlier: str, stop_tokens: Sequence[str], base: BaseModel) -> bool:
    specials = [token for token in base.tokenizer.get_added_vocab() if token in template]
    return template != earlier and any(
        with_terminator_replaced(template, token, stop) == earlier for token in specials for stop in stop_tokens
    )


def with_sink(job: Job, setting: str, token: str | None, track: Track) -> Job:
    """Return the job with --attention_sink resolved to `setting`. It is tokenised again if its token changes."""
    config, requested = (with_values(each, attention_sink=setting) for each in (job.config, job.requested))
    if token == job.sink_token:
        return replace(job, config=config, requested=requested)
    again = _tokenise(requested, job.sources, job.base, job.heritage, job.data.preparer.encoder.template, token, track)
    return replace(again, config=with_values(again.config, learning_rate=config.optimizer.learning_rate))


def with_learning_rate(job: Job, weights: StoredWeights) -> Job:
    """Resolve --learning_rate auto, which depends on the size of the base's weights."""
    if job.config.optimizer.learning_rate is not None:
        return job
    width, rms = job.base.config.get_text_config().hidden_size, weights.typical_rms(job.base.skeleton)
    rate = default_learning_rate(job.config, width, rms, job.schedule.num_steps)
    return replace(job, config=with_values(job.config, learning_rate=rate))


def without_retention(job: Job, track: Track) -> Job:
    """Return the job of a base that turns out to have no LM head. Refuse if retention was asked for."""
    asked = job.requested.retention
    if asked.retention_weight or asked.retention_data:
        raise InputError(
            f"{job.base.files.name} is stored without a language-model head, so it has no chat to retain.\n"
            "Leave --retention_weight and --retention_data out."
        )
    requested, template = with_values(job.requested, retention_weight=0.0), job.data.preparer.encoder.template
    return _tokenise(requested, job.sources, job.base, job.heritage, template, job.sink_token, track)


def with_trained_terminators(job: Job, weights: StoredWeights, track: Track) -> Job:
    """Return the job with a stop token that the base can produce. It is tokenised again if one had to be replaced."""
    if not (job.reply_ends and weights.head_key):
        return job
    head = weights.files.read(weights.head_key)
    tokenizer, template = job.base.tokenizer, job.data.preparer.encoder.template
    frozen = [token for token in job.reply_ends if token not in job.base.added_tokens]
    untrained = [token for token in frozen if is_untrained(head, tokenizer.convert_tokens_to_ids(token))]
    if not untrained:
        return job
    trained = next((token for token in _terminator_candidates(job.base) if not is_untrained(head, token)), None)
    if trained is None:
        raise InputError(
            f"{job.base.files.name} never learned {untrained[0]}, nor any other token that ends a text, so it "
            "could not learn to stop.\nStart from its instruction-tuned version."
        )
    replacement = tokenizer.convert_ids_to_tokens(trained)
    for token in untrained:
        logger.warning(
            "The base never learned %s, so replies end in %s instead, in training and in the exported model.",
            token,
            replacement,
        )
        template = with_terminator_replaced(template, token, replacement)
    if tokenizer.eos_token in untrained:
        tokenizer.eos_token = replacement
    return _tokenise(job.requested, job.sources, job.base, job.heritage, template, job.sink_token, track)


def warn_of_untrained_tokens(job: Job, weights: StoredWeights, spec: ModelSpec) -> None:
    """Warn of reserved tokens in the replies whose rows of the LM head are untrained, and stay frozen."""
    if not (job.stop_tokens and weights.head_key) or any(each.kind == "head" for each in spec.adapters.values()):
        return
    tokenizer = job.base.tokenizer
    reserved = set(tokenizer.get_added_vocab().values()) - set(job.base.added_ids)
    stops = tokenizer.convert_tokens_to_ids(job.stop_tokens)
    in_replies = {token for part in job.data.train.parts for token in part.store.supervised_ids(part.conversations)}
    if not (candidates := sorted(reserved.intersection(in_replies).difference(stops))[:_MAX_TOKENS_CHECKED]):
        return
    head = weights.files.read(weights.head_key)
    if untrained := [token for token in candidates if is_untrained(head, token)]:
        logger.warning(
            "Replies hold %s, which the base never learned and cannot tell from its other reserved tokens, so it will "
            "not learn to write them. Add %s to --target_modules, or use new tokens with --add_tokens.",
            " ".join(tokenizer.convert_ids_to_tokens(untrained)),
            short_name(weights.head_weight.removesuffix(".weight")),
        )


def _terminator_candidates(base: BaseModel) -> list[int]:
    tokenizer = base.tokenizer
    declared = getattr(base.config.get_text_config(), "eos_token_id", None)
    ends_of_text = [
        number for token, number in tokenizer.get_added_vocab().items() if "endoftext" in token.replace("_", "")
    ]
    candidates = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared]), *ends_of_text]
    return [number for number in candidates if number is not None and number < len(tokenizer)]


def _tokenise(
    config: TrainConfig,
    sources: Sources,
    base: BaseModel,
    heritage: Heritage,
    template: str,
    sink_token: str | None,
    track: Track,
) -> Job:
    data = load_data(sources, config, base.tokenizer, template, track, sink_token, heritage.ancestry)
    resolved = with_values(config, mode=_resolve_mode(config.objective.mode, data.train))
    if sources.held_out:
        _check_held_out(data.held_out, resolved)
    resolved = with_batch_sizes(resolved, data.train)
    _, schedule = _schedule(with_values(resolved, retention_weight=0.0, retention_data=()), data.train)
    if resolved.optimizer.num_train_epochs is None:
        resolved = with_values(resolved, num_train_epochs=default_epochs(config, schedule.steps_per_epoch))

    resolved, chats = with_retention_weight(resolved, chats_in(base, template)), CachedChats()
    if resolved.retention.retention_weight:
        # Chats begin with no sink token, so one tokenisation serves whichever the run ends up with.
        encoder = Encoder.for_objective(base.tokenizer, template, config.objective, None)
        chats = heritage.retention_chats or CachedChats(load_retention_chats(sources, config, encoder, track))
        if not chats.sequences:
            _refuse_retention_without_chats(config)
            resolved = with_values(resolved, retention_weight=0.0)
        elif not resolved.retention.retention_batch_size:
            resolved = with_values(
                resolved, retention_batch_size=default_retention_batch_size(schedule, chats.sequences)
            )

    objectives, schedule = _schedule(resolved, data.train, chats)
    return Job(resolved, config, base, sources, data, objectives, schedule, sink_token, heritage)


def _schedule(
    config: TrainConfig, corpus: Corpus, chats: CachedChats | None = None
) -> tuple[dict[str, Objective], Schedule]:
    """Return the objectives that have examples, and their steps. `chats` are those of retention."""
    enabled = enabled_objectives(config)
    if chats and isinstance(retention := enabled.get(Retention.name), Retention):
        retention.chats = chats
    schedule = Schedule({name: each.sampler(corpus) for name, each in enabled.items()}, config.optimizer)
    return {name: enabled[name] for name in schedule.samplers}, schedule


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


def _resolve_mode(mode: str, corpus: Corpus) -> str:
    has_pairs, has_conversations = corpus.count("pairs") > 0, corpus.count("conversations") > 0
    found = "unified" if has_pairs and has_conversations else "embedding" if has_pairs else "generative"
    dropped = sorted({reason for part in corpus.parts for reason in part.store.summary.dropped})
    why = f" (rows left out: {'; '.join(dropped)})" if dropped else ""
    too_short = "--generative_max_len" in why and not has_conversations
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
