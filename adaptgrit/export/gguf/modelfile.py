"""Writes Ollama's Modelfile. Ollama reads no Jinja, so the chat template is rendered on probes and rebuilt in Go's."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from adaptgrit.dataset.examples import BadRow, Conversation
from adaptgrit.dataset.tokenization.encoding import Encoder

MODELFILE, EMBEDDING_MODELFILE = "Modelfile", "Modelfile.embed"
_SLOT = "adaptgritslot"


@dataclass(frozen=True)
class _Pieces:
    """A template's fixed text, in the order in which a conversation meets it."""

    before_system: str
    after_system: str
    # Stands for the two above and the text between them, in a conversation without a system message.
    opening: str
    before_reply: str
    after_reply: str
    generation_prompt: str

    def render(self, system: str | None, turns: Sequence[str]) -> str:
        """Do in Python what `go_template` does."""
        text = self.before_system + system + self.after_system if system else self.opening
        text += "".join(turn + (self.after_reply if n % 2 else self.before_reply) for n, turn in enumerate(turns[:-1]))
        return text + turns[-1] + self.generation_prompt

    @property
    def default_system(self) -> str | None:
        pattern = f"{re.escape(self.before_system)}(.+){re.escape(self.after_system)}"
        return found[1] if (found := re.fullmatch(pattern, self.opening, re.DOTALL)) else None

    def go_template(self) -> str:
        piece = {name: _go_literal(text) for name, text in vars(self).items()}
        lines = [
            "{{- if .System }}" + piece["before_system"] + "{{ .System }}" + piece["after_system"],
            "{{- else }}" + piece["opening"] + "{{ end }}",
            "{{- range $i, $message := .Messages }}",
            "{{- $last := eq (len (slice $.Messages $i)) 1 }}",
            '{{- if eq .Role "user" }}{{ .Content }}',
            "{{- if $last }}" + piece["generation_prompt"] + "{{ else }}" + piece["before_reply"] + "{{ end }}",
            '{{- else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}' + piece["after_reply"] + "{{ end }}",
            "{{- end }}",
            "{{- end }}",
        ]
        return "\n".join(lines)


def modelfile(gguf_name: str, encoder: Encoder, stop_tokens: Sequence[str], context_length: int) -> str | None:
    """Return the Modelfile's text, or None if the chat template does more than put fixed text around each turn."""
    try:
        pieces = _find_pieces(encoder)
        turns = ["One?", "Two.", "Three?", "Four.", "Five?"]
        trials = [(system, turns[:count]) for system in ("Be brief.", None) for count in (1, 5)]
        if any(pieces.render(*trial) != _render(encoder, *trial) for trial in trials):
            return None
    except (BadRow, ValueError):
        return None
    lines = [f"FROM ./{gguf_name}", f'TEMPLATE """{pieces.go_template()}"""']
    # The template has the default too, for a text that a Modelfile cannot quote.
    if (system := pieces.default_system) and system == system.strip().strip('"') and '"""' not in system:
        lines.append(f'SYSTEM """{system}"""')
    lines += [f'PARAMETER stop "{token}"' for token in stop_tokens if re.fullmatch(r'[^"\n]+', token)]
    return "\n".join([*lines, f"PARAMETER num_ctx {context_length}\n"])


def _find_pieces(encoder: Encoder) -> _Pieces:
    before_system, after_system, before_reply, after_reply, prompt = _render(encoder, _SLOT, [_SLOT] * 3).split(_SLOT)
    opening, _ = _render(encoder, None, [_SLOT]).split(_SLOT)
    return _Pieces(before_system, after_system, opening, before_reply, after_reply, prompt)


def _render(encoder: Encoder, system: str | None, turns: Sequence[str]) -> str:
    """Return our prompt, less any BOS, which Ollama's tokenizer adds. Raise ValueError if ours has no such BOS."""
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": "assistant" if n % 2 else "user", "content": turn} for n, turn in enumerate(turns)]
    bos = encoder.backend.decode(encoder.leading, skip_special_tokens=False)
    if not (prompt := encoder.chat.prompt(Conversation(tuple(messages)))).startswith(bos):
        raise ValueError("the chat template writes no BOS")
    return prompt.removeprefix(bos)


def _go_literal(text: str) -> str:
    """Return an action that prints `text`, escaped so that it ends neither Go's braces nor the Modelfile's quotes."""
    return "{{ " + json.dumps(text.replace('"', "\0"), ensure_ascii=False).replace("\\u0000", "\\x22") + " }}"
