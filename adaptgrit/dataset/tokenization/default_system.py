"""Keeps the message of --system in a few lines of Jinja before a chat template, so that every tool applies it.

`Renderer` takes those lines off again and adds the message itself, so a row has the same tokens as if it held it.
"""

import json
import re

# llama.cpp's Jinja takes all of this too. Without control characters, a JSON string is also a literal of both.
_BEFORE_TEXT = """\
{#- The default system message. #}
{%- if not messages or messages[0]['role'] not in ['system', 'developer'] %}
    {%- set messages = [{'role': 'system', 'content': """
_AFTER_TEXT = """}] + messages %}
{%- endif %}
"""
_INTO_USER_TURN = r"""{#- The template has no system turn, so that text opens the first user turn. #}
{%- if not messages[0]['content'] %}
    {%- set messages = messages[1:] %}
{%- elif messages | length > 1 and messages[1]['role'] == 'user' %}
    {%- set first_turn = messages[0]['content'] + '\n\n' + messages[1]['content'] %}
    {%- set messages = [{'role': 'user', 'content': first_turn}] + messages[2:] %}
{%- else %}
    {%- set messages = [{'role': 'user', 'content': messages[0]['content']}] + messages[1:] %}
{%- endif %}
"""
_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\nrt])*"'
_PREFIX = re.compile(f"{re.escape(_BEFORE_TEXT)}({_STRING}){re.escape(_AFTER_TEXT)}(?:{re.escape(_INTO_USER_TURN)})?")


def system_prefix(text: str, has_system_turn: bool) -> str:
    """Return the Jinja that makes `text` the system message of a conversation that opens without one."""
    prefix = _BEFORE_TEXT + json.dumps(text, ensure_ascii=False) + _AFTER_TEXT
    return prefix if has_system_turn else prefix + _INTO_USER_TURN


def prefix_of(template: str) -> str:
    """Return the template's `system_prefix`, or "" if it has none."""
    found = _PREFIX.match(template)
    return found[0] if found else ""


def default_system_of(template: str | None) -> str | None:
    """Return the text in the template's `system_prefix`. A default of the model's publisher does not count."""
    found = _PREFIX.match(template or "")
    return json.loads(found[1]) if found else None


def without_default_system(template: str) -> str:
    """Return the template as it was before it got a `system_prefix`."""
    return template.removeprefix(prefix_of(template))
