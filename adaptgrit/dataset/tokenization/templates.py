"""Finds the chat template of a run."""

import importlib.util
import json
import re
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from adaptgrit.dataset.sources.json_rows import explain_json_error
from adaptgrit.dataset.sources.source import system_refusal
from adaptgrit.errors import InputError, suggest

_BUNDLED_FOLDER = Path(__file__).parent / "chat_templates"


def built_in_templates() -> dict[str, Path]:
    """Return the paths, by name, of adaptgrit's templates and the models' templates that trl ships.

    trl is located and not imported, which would take seconds.
    """
    trl = importlib.util.find_spec("trl")
    folders = [Path(trl.origin).parent / "chat_templates"] if trl and trl.origin else []
    paths = [path for folder in (*folders, _BUNDLED_FOLDER) for path in sorted(folder.glob("*.jinja"))]
    return {path.stem: path for path in paths if not path.stem.endswith("_training")}


def absolute_template(choice: str | None) -> str | None:
    """Return --chat_template with a file's path made absolute, so that the run can resume from any folder."""
    is_file = choice and choice not in built_in_templates() and Path(choice).expanduser().is_file()
    return str(Path(choice).expanduser().absolute()) if choice and is_file else choice


def resolve_template(choice: str | None, tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the Jinja source for --chat_template. The default is the model's template, or else `plain`."""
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
    template = _read_template(path)
    adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    return "{{- bos_token }}\n" + template if path.parent == _BUNDLED_FOLDER and adds_bos else template


def _read_template(path: Path) -> str:
    try:
        text = path.read_text(encoding=json.detect_encoding(path.read_bytes()))
    except OSError as error:
        raise system_refusal(f"{path} cannot be read", error, "Check its permissions") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text.\nSave it as UTF-8.") from None
    # JSON is valid Jinja too, and would be trained on with its braces and escapes.
    is_json = path.suffix.lower() == ".json" or re.match(r'\s*\{\s*"', text)
    if not (template := _template_in_json(text, path) if is_json else text).strip():
        raise InputError(
            f'{path} holds no chat template.\nGive a Jinja file, or a JSON file with a "chat_template" text.'
        )
    return template


def _template_in_json(text: str, path: Path) -> str:
    """Return the "chat_template" of a JSON file, or "" if it has none."""
    try:
        template = json.loads(text)["chat_template"]
        # A tokenizer's config may list several by name.
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}["default"]
    except json.JSONDecodeError as error:
        cause = explain_json_error(error)
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({cause}).\nMend the file there.") from None
    except (KeyError, TypeError, RecursionError):
        return ""
    return template if isinstance(template, str) else ""


def with_terminator_replaced(template: str, old: str, new: str) -> str:
    """Return a template that writes the token `new` wherever this one writes `old`."""
    opening = f"{{%- filter replace({json.dumps(old)}, {json.dumps(new)}) %}}\n"
    # Jinja drops a template's last newline, but not one before a closing tag.
    return opening + template.removesuffix("\n") + "{% endfilter %}"
