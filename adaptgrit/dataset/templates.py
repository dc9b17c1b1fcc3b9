"""Finds the chat template of a run."""

import importlib.util
import json
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from adaptgrit.errors import InputError, suggest

_OWN_FOLDER = Path(__file__).parent / "chat_templates"


def built_in_templates() -> dict[str, Path]:
    """Ours, and the models' own templates that trl ships. trl is located, not imported, which would take seconds."""
    trl = importlib.util.find_spec("trl")
    folders = [Path(trl.origin).parent / "chat_templates"] if trl and trl.origin else []
    paths = [path for folder in (*folders, _OWN_FOLDER) for path in sorted(folder.glob("*.jinja"))]
    return {path.stem: path for path in paths if not path.stem.endswith("_training")}


def resolve_template(choice: str | None, tokenizer: PreTrainedTokenizerBase) -> str:
    if choice is None:
        if isinstance(named := tokenizer.chat_template, dict) and "default" not in named:
            raise InputError(
                f"the model has the chat templates {', '.join(named)}, and none is its default.\n"
                "Give --chat_template the file of one."
            )
        if tokenizer.chat_template:
            return tokenizer.get_chat_template()
        choice = "plain"
    built_in = built_in_templates()
    path = built_in.get(choice, Path(choice).expanduser())
    if not path.is_file():
        raise InputError(
            f"--chat_template {choice} is neither a file nor a built-in name.{suggest(choice, built_in)}\n"
            "Give a Jinja file, or a name such as plain, gritlm, alpaca, llama3, qwen2_5 or qwen3."
        )
    try:
        template = path.read_text(encoding="utf-8-sig")
        if path.suffix == ".json":
            template = json.loads(template)["chat_template"] + ""
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f'{path} holds no chat template.\nGive a UTF-8 Jinja file, or a JSON file with a "chat_template" text.'
        ) from None
    adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    return "{{- bos_token }}\n" + template if path.parent == _OWN_FOLDER and adds_bos else template


def with_terminator_replaced(template: str, old: str, new: str) -> str:
    """A template that writes the token `new` wherever this one writes `old`."""
    opening = f"{{%- filter replace({json.dumps(old)}, {json.dumps(new)}) %}}\n"
    # Jinja drops a template's last newline, but not one before a closing tag.
    return opening + template.removesuffix("\n") + "{% endfilter %}"
