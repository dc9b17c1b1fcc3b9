"""Opens a run's base model. A run that continues earlier adapters loads it as they were trained.

Its chat template and EOS token are then theirs, with any token that had to be replaced in them.
"""

from dataclasses import replace
from pathlib import Path

from adaptgrit.config.run_format import MANIFEST_FILE, PEFT_CONFIG
from adaptgrit.config.settings import TrainConfig
from adaptgrit.model.base.hub import ModelFiles
from adaptgrit.model.base.pretrained import BaseModel, load_tokenizer, open_base
from adaptgrit.runs.manifest import Manifest, read_manifest


def open_base_of(config: TrainConfig, resumed: Manifest | None = None) -> BaseModel:
    """`resumed` is the manifest of the checkpoint that the run goes on from, if there is one."""
    base = open_base(config.base.model, config.base.revision, config.base.trust_remote_code)
    start = Path(config.adapter.init_from).expanduser().resolve() if config.adapter.init_from else None
    earlier = resumed or (read_manifest(start) if start and (start / MANIFEST_FILE).is_file() else None)
    if earlier:
        base = base.as_loaded_by(earlier.base_record)
        if config.adapter.init_from:
            base = replace(
                base,
                chat_template=earlier.chat_template,
                eos_token=earlier.eos_token,
                named_templates=earlier.named_templates,
            )
    else:
        if start != base.files.folder:
            base.check_holds_no_adapter()
        if start and all((start / name).is_file() for name in (PEFT_CONFIG, "tokenizer_config.json")):
            base = _with_chat_format_of(start, base)
    return base.with_tokens(config.adapter.add_tokens)


def _with_chat_format_of(adapter: Path, base: BaseModel) -> BaseModel:
    """Return the base with the templates and the EOS token that a PEFT adapter was saved with."""
    tokenizer = load_tokenizer(ModelFiles(str(adapter), None, adapter), base.trust_remote_code)
    own = tokenizer.chat_template
    named = dict(own) if isinstance(own, dict) else {"default": own}
    return replace(base, chat_template=named.pop("default", None), eos_token=tokenizer.eos_token, named_templates=named)
