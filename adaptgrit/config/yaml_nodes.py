"""Parses a config file into YAML nodes, which keep each value's spelling and line."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import yaml

from adaptgrit.utils.errors import InputError, summarise

_NESTED = "settings cannot be nested.\nWrite one `flag: value` per line, without sections."
_NULL = "tag:yaml.org,2002:null"


def read_pairs(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    """Return the file's top-level (key, value) YAML nodes, which keep their line numbers for error messages."""
    try:
        raw = path.read_bytes()
        document = _compose(raw.decode(json.detect_encoding(raw)))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text.\nSave it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        remedy = "Write one `flag: value` per line, and put quotes around text that holds a colon"
        if "escape" in str(error.problem):
            remedy = "Put single quotes around text that holds a backslash"
        raise InputError(f"{path}, line {line}: not valid YAML ({error.problem}).\n{remedy}.") from None
    except RecursionError:
        raise InputError(f"{path}: {_NESTED}") from None
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read: {summarise(error)}.\nGive a readable YAML file.") from None
    if document is None:
        return []
    if not isinstance(document, yaml.MappingNode):
        raise InputError(
            f"{path} does not hold settings.\nWrite one `flag: value` per line, with a space after the colon."
        )
    return document.value


def node_value(node: yaml.Node) -> Any:
    """Return a node's value as a string, a list of strings or None.

    Scalars stay strings so that the flag's type decides how to read them. YAML would read 2e-5 as a string and `no` as
    false.
    """
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    if not isinstance(node, yaml.ScalarNode):
        raise InputError(_NESTED)
    return None if node.tag == _NULL else node.value


def node_json(node: yaml.Node) -> str:
    """Return a nested value as JSON, which is how a command line would give it."""
    try:
        return json.dumps(_nested_value(node))
    except RecursionError:
        raise InputError("the value holds itself, or is nested too deeply.\nWrite it out plainly.") from None


def _compose(text: str) -> yaml.Node | None:
    """Parse YAML into nodes, normalising its whitespace only if it is not a valid mapping as written.

    Normalising every file would also change the tabs inside a block of text.
    """
    with contextlib.suppress(yaml.YAMLError):
        document = yaml.compose(text, yaml.SafeLoader)
        if isinstance(document, yaml.MappingNode):
            return document
    return yaml.compose(_normalise_whitespace(text), yaml.SafeLoader)


def _normalise_whitespace(text: str) -> str:
    """Replace tabs and no-break spaces in indentation and around values, where YAML rejects them.

    Those inside a value are kept.
    """
    gap = "[ \t\xa0]"
    layout = rf"(?m)^{gap}*(-{gap}+|[\w-]+{gap}*:{gap}+)?|{gap}+(?=\r?$|#)"
    return re.sub(layout, lambda match: match[0].replace("\t", "  ").replace("\xa0", " "), text)


def _nested_value(node: yaml.Node) -> Any:
    """Return a node as dicts, lists and scalars. Unquoted scalars are typed as in JSON, so that 2e-5 is a number."""
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): _nested_value(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_nested_value(item) for item in node.value]
    if isinstance(node, yaml.ScalarNode) and not node.style:
        with contextlib.suppress(ValueError):
            return json.loads(node.value)
    return node_value(node)
