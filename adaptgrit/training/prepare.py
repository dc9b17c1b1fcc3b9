"""Prepares a run's settings and data, in the same way for `train`, `plan` and `data`. No weights are loaded here.

Bad rows and a job that does not fit are refused before any weights are downloaded, so the data is tokenised with the
base's usual stop and sink tokens. For the few bases whose weights call for another, `retokenize` reads it again.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from adaptgrit.config.flags import with_values
from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.corpus import Corpus
from adaptgrit.dataset.loading import Data, Sources, load_data
from adaptgrit.dataset.readers.locate import absolute_entry
from adaptgrit.dataset.samplers import Schedule
from adaptgrit.dataset.tokenization.chat import (
    absolute_template,
    own_template,
    resolve_template,
    with_default_system,
    with_terminator_replaced,
)
from adaptgrit.dataset.tokenization.default_system import default_system_of, without_default_system
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.dataset.tokenization.sink_token import choose_sink_token
from adaptgrit.model.base.architecture import short_name
from adaptgrit.model.base.pretrained import BaseModel
from adaptgrit.model.base.weights import StoredWeights, is_untrained
from adaptgrit.model.defaults import adapt_to_base, sink_obstacle, sink_token_of_base
from adaptgrit.objectives.base import Objective
from adaptgrit.runs.checkpoint import Checkpoint
from adaptgrit.training.defaults import choose_defaults, schedule_objectives, with_earlier_choices
from adaptgrit.training.parent import ParentRun, read_parent
from adaptgrit.utils.errors import InputError

logger = logging.getLogger(__name__)

# Each check reads the whole LM head.
_MAX_TOKENS_CHECKED = 32


@dataclass(frozen=True)
class PreparedRun:
    """The settings and the tokenised data of a run."""

    # The settings as the user gave them, and with each "auto" resolved that can be without the weights.
    requested: TrainConfig
    config: TrainConfig
    base: BaseModel
    parent: ParentRun
    data: Data
    # The objectives that have examples to train on, by name, and their batches.
    objectives: dict[str, Objective]
    schedule: Schedule


def prepare_run(
    config: TrainConfig, sources: Sources, base: BaseModel, resumed: Checkpoint | None = None
) -> PreparedRun:
    """Resolve the settings against the base, tokenise the data, and choose the defaults that depend on the data."""
    requested = _resolve_against_base(config, base, resumed)
    parent = read_parent(requested, base, resumed)
    template = _choose_template(requested, base, parent)
    if requested.data.default_system:
        splits_special = requested.objective.split_special_tokens
        template = with_default_system(base.tokenizer, template, requested.data.default_system, splits_special)
    if requested.objective.mode == "embedding":
        _refuse_new_system(requested, base, "--mode embedding trains on none")
    sink_token = _choose_sink_token(requested, base, template, parent, resumed)
    run = _prepare_data(requested, base, parent, sources, template, sink_token)
    if not run.data.train.has_chats:
        _refuse_new_system(requested, base, "--train_data has none")
    return replace(run, config=with_values(run.config, attention_sink=_sink_setting(run.config, parent, resumed)))


def retokenize(run: PreparedRun, template: str, sink_token: str | None) -> PreparedRun:
    """Return the run with its data in another template or after another sink token."""
    again = _prepare_data(run.requested, run.base, run.parent, run.data.sources, template, sink_token)
    settled = {
        "learning_rate": run.config.optimizer.learning_rate,
        "attention_sink": run.config.objective.attention_sink,
    }
    return replace(again, config=with_values(again.config, **settled))


def _prepare_data(
    requested: TrainConfig,
    base: BaseModel,
    parent: ParentRun,
    sources: Sources,
    template: str,
    sink_token: str | None,
) -> PreparedRun:
    encoder = Encoder.for_objective(base.tokenizer, template, requested.objective, sink_token)
    data = load_data(sources, requested, encoder, parent.rows_seen, parent.splits_by_order)
    config, retention_chats = choose_defaults(requested, base, data, parent.retention_chats)
    if not (config.objective.embeds or parent.sink) and sink_token != sink_token_of_base(base):
        # Only the rows tell that a run of --mode auto embeds nothing. Its conversations have no sink token anyway.
        encoder = Encoder.for_objective(base.tokenizer, template, config.objective, sink_token_of_base(base))
        data = replace(data, preparer=replace(data.preparer, encoder=encoder))
    objectives, schedule = schedule_objectives(config, data.train, retention_chats)
    return PreparedRun(requested, config, base, parent, data, objectives, schedule)


def _resolve_against_base(config: TrainConfig, base: BaseModel, resumed: Checkpoint | None) -> TrainConfig:
    """Return the settings with the base's conventions, with any earlier choices, and with absolute paths."""
    if resumed:
        config = with_earlier_choices(config, resumed.manifest.settings)
    if resumed and resumed.manifest.sink_failure and config.objective.attn == "auto":
        # The run may have turned to causal attention when its sink could not be kept.
        config = with_values(config, attn=resumed.manifest.settings.objective.attn)
    return with_values(
        adapt_to_base(config, base),
        train_data=tuple(map(absolute_entry, config.data.train_data)),
        eval_data=tuple(map(absolute_entry, config.data.eval_data)),
        retention_data=tuple(map(absolute_entry, config.retention.retention_data)),
        chat_template=absolute_template(config.data.chat_template),
        system=config.data.system or _inherited_system(config, base),
        init_from=config.adapter.init_from and str(Path(config.adapter.init_from).expanduser().absolute()),
    )


def _earlier_systems(config: TrainConfig, base: BaseModel) -> tuple[str | None, str | None]:
    """Return what an earlier --system put into the chosen template, and into that of --init_from or --model."""
    chosen = resolve_template(config.data.chat_template, base.tokenizer)
    return default_system_of(chosen), default_system_of(own_template(base.tokenizer))


def _inherited_system(config: TrainConfig, base: BaseModel) -> str | None:
    """Return the message that a run keeps if it is given no --system."""
    of_chosen, of_model = _earlier_systems(config, base)
    text = of_chosen or of_model
    if text:
        logger.info("Keeping an earlier run's system message. --system TEXT replaces it, and --system none drops it.")
    return text


def _refuse_new_system(config: TrainConfig, base: BaseModel, reason: str) -> None:
    """A run without conversations may only pass on the message that its template or its starting model has."""
    if config.data.default_system not in (None, *_earlier_systems(config, base)):
        raise InputError(
            f"--system is for conversations, and {reason}.\n"
            "Leave it out. What goes before a query is --query_instruction."
        )


def _choose_template(config: TrainConfig, base: BaseModel, parent: ParentRun) -> str:
    """Return the chat template, less any message of --system.

    If the parent had the same one with its stop token replaced, return the parent's.
    """
    template = without_default_system(resolve_template(config.data.chat_template, base.tokenizer))
    of_parent = without_default_system(base.chat_template or "")
    if of_parent and of_parent != template:
        for token in base.tokenizer.get_added_vocab():
            stops = parent.stop_tokens if token in template else ()
            if any(with_terminator_replaced(template, token, stop) == of_parent for stop in stops):
                return of_parent
    return template


def _choose_sink_token(
    config: TrainConfig, base: BaseModel, template: str, parent: ParentRun, resumed: Checkpoint | None
) -> str | None:
    """Return the token that begins each embedded text. Adapters that are continued keep the one that they have."""
    if resumed:
        return resumed.manifest.sink_token
    if parent.sink and parent.sink.changes:
        return parent.sink.token
    token = sink_token_of_base(base)
    if token or config.objective.attention_sink == "off" or sink_obstacle(config):
        return token
    return choose_sink_token(base.tokenizer, template, config.objective.pooling_method == "lasttoken")


def _sink_setting(config: TrainConfig, parent: ParentRun, resumed: Checkpoint | None) -> str:
    """Resolve --attention_sink as far as that can be done without the model. The mode must be resolved."""
    asked = config.objective.attention_sink
    if parent.sink and parent.sink.changes:
        if asked == "off":
            raise InputError(
                "these adapters were trained with the attention sink kept, and are another model without it.\n"
                "Leave --attention_sink out."
            )
        return "keep"
    if resumed:
        # The command that began the run must resume it. Any other `keep` is refused later, as a changed setting.
        return "off" if asked == "auto" or resumed.manifest.sink_failure else asked
    obstacle = sink_obstacle(config)
    if obstacle and asked == "keep":
        raise InputError(f"--attention_sink keep has no use here: {obstacle}.\nLeave it out.")
    if not obstacle and asked == "off" and parent.factors and not parent.sink:
        logger.info(
            "These adapters record no attention sink, so it stays off and their vectors hold. If they have not "
            "learned to retrieve yet, --attention_sink auto trains better."
        )
    return "off" if obstacle else asked


def stop_tokens_of(data: Data, parent: ParentRun) -> list[str]:
    """Return the tokens that training puts at the end of a reply or a tool call, and any that are inherited."""
    tokens = data.reply_ends
    if any(part.store.summary.num_with_calls for part in data.train.parts):
        tokens.append(data.encoder.chat.call_terminator)
    return list(dict.fromkeys([*tokens, *parent.stop_tokens]))


def with_trained_stop_tokens(run: PreparedRun, weights: StoredWeights) -> PreparedRun:
    """Return the run with stop tokens that the base can produce. Adapters cannot teach it one that it never learned."""
    base, tokenizer = run.base, run.base.tokenizer
    frozen = [token for token in run.data.reply_ends if token not in base.added_tokens]
    if not (frozen and weights.head_key):
        return run
    head = weights.files.read(weights.head_key)
    untrained = [token for token in frozen if is_untrained(head, tokenizer.convert_tokens_to_ids(token))]
    if not untrained:
        return run
    trained = next((token for token in _terminator_candidates(base) if not is_untrained(head, token)), None)
    if trained is None:
        raise InputError(
            f"{base.files.name} never learned {untrained[0]}, nor any other token that ends a text, so it "
            "could not learn to stop.\nStart from its instruction-tuned version."
        )
    replacement, template = tokenizer.convert_ids_to_tokens(trained), run.data.encoder.template
    for token in untrained:
        logger.warning(
            "The base never learned %s, so replies end in %s instead, in training and in the exported model.",
            token,
            replacement,
        )
        template = with_terminator_replaced(template, token, replacement)
    if tokenizer.eos_token in untrained:
        tokenizer.eos_token = replacement
    return retokenize(run, template, run.data.encoder.sink_token)


def _terminator_candidates(base: BaseModel) -> list[int]:
    tokenizer = base.tokenizer
    declared = getattr(base.config.get_text_config(), "eos_token_id", None)
    ends_of_text = [
        number for token, number in tokenizer.get_added_vocab().items() if "endoftext" in token.replace("_", "")
    ]
    candidates = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared]), *ends_of_text]
    return [number for number in candidates if number is not None and number < len(tokenizer)]


def warn_of_untrained_tokens(
    base: BaseModel, weights: StoredWeights, corpus: Corpus, stop_tokens: Sequence[str]
) -> None:
    """Warn of reserved tokens in the replies whose rows of the frozen LM head are untrained."""
    if not (stop_tokens and weights.head_key):
        return
    tokenizer = base.tokenizer
    reserved = set(tokenizer.get_added_vocab().values()) - {
        *base.added_ids,
        *tokenizer.convert_tokens_to_ids(stop_tokens),
    }
    candidates = sorted(reserved & corpus.supervised_ids())[:_MAX_TOKENS_CHECKED]
    if not candidates:
        return
    head = weights.files.read(weights.head_key)
    untrained = [token for token in candidates if is_untrained(head, token)]
    if untrained:
        logger.warning(
            "Replies hold %s, which the base never learned and cannot tell from its other reserved tokens, so it will "
            "not learn to write them. Add %s to --target_modules, or use new tokens with --add_tokens.",
            " ".join(tokenizer.convert_ids_to_tokens(untrained)),
            short_name(weights.head_weight.removesuffix(".weight")),
        )
