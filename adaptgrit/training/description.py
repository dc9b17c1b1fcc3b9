"""What a run records of its start, for a resume and a merge: its manifest, and the model's first outputs."""

import dataclasses

from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.loading import Data
from adaptgrit.dataset.tokenization.chat import own_template
from adaptgrit.dataset.tokenization.default_system import prefix_of, without_default_system
from adaptgrit.dataset.tokenization.rendering import template_for_tools
from adaptgrit.model.base.architecture import dropped_prefixes, peft_targets
from adaptgrit.model.base.pretrained import BaseModel, BaseRecord
from adaptgrit.model.base.weights import StoredWeights
from adaptgrit.model.build import ModelSpec
from adaptgrit.model.grit import GritModel
from adaptgrit.model.reference_outputs import (
    ReferenceOutputs,
    encode_prompted_reference_texts,
    encode_reference_texts,
    record_untrained,
)
from adaptgrit.runs.manifest import Manifest, library_versions
from adaptgrit.training.differences import fingerprints_by_source
from adaptgrit.training.parent import ParentRun
from adaptgrit.training.prepare import stop_tokens_of


def describe_run(
    config: TrainConfig, spec: ModelSpec, weights: StoredWeights, data: Data, parent: ParentRun
) -> Manifest:
    """Return the run's manifest, without what only the loaded model tells: the base's fingerprint and the sink."""
    base, lm = spec.base, spec.base.skeleton
    first_projection = weights.projections.get(f"{next(iter(spec.adapters))}.weight")
    has_system = prefix_of(own_template(base.tokenizer))
    uses_template = data.train.has_chats or config.data.chat_template or base.chat_template or has_system
    template = data.encoder.template if uses_template else None
    query = data.train.prompt_instruction("query", config.objective.query_instruction)
    passage = data.train.prompt_instruction("passage", config.objective.passage_instruction)
    return Manifest(
        settings=config,
        lineage=dataclasses.replace(
            parent.lineage,
            train_data=fingerprints_by_source(data.train),
            eval_data=fingerprints_by_source(data.held_out) if data.sources.held_out else {},
            versions=library_versions(),
        ),
        base_fingerprint="",
        base_record=BaseRecord(
            type(lm).__name__, tuple(sorted(spec.quantised)), weights.key_mapping.renamings, base.as_causal_lm
        ),
        has_head=weights.has_head,
        is_wrapper=bool(dropped_prefixes(lm)),
        adapters=dict(spec.adapters),
        has_peft_adapter=not peft_obstacle(spec),
        peft_targets=peft_targets(lm, [name for name, each in spec.adapters.items() if each.kind != "experts"]),
        transposed=bool(first_projection and first_projection.transposed),
        data_fingerprints=data.train.fingerprints,
        retention_fingerprints=data.retention_fingerprints,
        held_out_fingerprints=sorted(data.held_out.fingerprints),
        example_fingerprints=[part.example_fingerprint for part in data.train.parts],
        splits_by_order=parent.splits_by_order,
        prompts={"query": data.encoder.prefix(query), "document": data.encoder.prefix(passage)},
        chat_template=template,
        named_templates=_named_templates(base, template) if template else {},
        eos_token=base.tokenizer.eos_token,
        stop_tokens=stop_tokens_of(data, parent),
        sink_token=data.encoder.sink_token,
    )


def _named_templates(base: BaseModel, template: str) -> dict[str, str]:
    """Return the templates to export beside `template`: the parent's, and a tool_use one that --system has changed."""
    named = {}
    if without_default_system(template) == without_default_system(base.chat_template or ""):
        named = dict(base.named_templates)
    for_tools = template_for_tools(base.tokenizer, template)
    if template != own_template(base.tokenizer) and (for_tools != template or "tool_use" in named):
        named["tool_use"] = for_tools
    return named


def peft_obstacle(spec: ModelSpec) -> str | None:
    """Return what keeps PEFT from expressing the run's new tokens, if it has any."""
    if not spec.base.added_tokens:
        return None
    if not all(adapter.is_in_block for adapter in spec.adapters.values()):
        return "beside an adapter on the embedding or the LM head"
    return "to an LM head with a bias" if spec.base.skeleton.get_output_embeddings().bias is not None else None


def record_starting_outputs(model: GritModel, manifest: Manifest, base: BaseModel, data: Data) -> ReferenceOutputs:
    """Record the starting model's outputs on a few fixed texts, against which a merge or a resume is checked."""
    config, prompted = manifest.settings, []
    texts = encode_reference_texts(base.tokenizer, config.adapter.add_tokens, manifest.sink_token)
    if manifest.embeds:
        limits = {"query": config.batch.query_max_len, "document": config.batch.passage_max_len}
        prompted = encode_prompted_reference_texts(data.encoder, manifest.prompts, limits)
    return record_untrained(model, texts, prompted, logits=manifest.has_head, embeddings=manifest.embeds)
