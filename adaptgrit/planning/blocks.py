"""Lets a memory trace run one block of each kind, and count the others as copies of those."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from adaptgrit.adapters.spec import AdapterSpec
from adaptgrit.backends.meta import MemoryTrace
from adaptgrit.model.overrides import Forward, wrapping_forwards


class BlockSample:
    """The blocks that are traced: the first and the last, which are unlike the rest, and one of each kind between."""

    def __init__(self, blocks: Mapping[str, nn.Module], adapters: Mapping[str, AdapterSpec]) -> None:
        self._blocks = list(blocks.values())
        # For each block, the number of the traced one that stands for it.
        self._stand_ins: list[int] = []
        first_of_kind: dict[Hashable, int] = {}
        follows_adapter = False
        for number, (name, block) in enumerate(blocks.items()):
            own = [(key.removeprefix(name), spec) for key, spec in adapters.items() if key.startswith(f"{name}.")]
            # Blocks save nothing for the backward pass until one has had an adapter.
            kind = number if number in (0, len(blocks) - 1) else (follows_adapter, *own, *_structure_of(block))
            self._stand_ins.append(first_of_kind.setdefault(kind, number))
            follows_adapter = follows_adapter or bool(own)
        self.skipped = {name for number, name in enumerate(blocks) if self._stand_ins[number] != number}

    @contextmanager
    def skipping(self, trace: MemoryTrace) -> Iterator[Counter[str]]:
        """Run only the traced blocks. Afterwards the result has the "device" and "host" bytes that the others keep."""
        at_entry: list[tuple[int, int]] = []
        output = None

        def run(number: int, forward: Forward, *args: Any, **options: Any) -> Any:
            nonlocal output
            at_entry.append((trace.live, trace.host))
            if self._stand_ins[number] == number:
                output = forward(*args, **options)
            return output

        kept: Counter[str] = Counter()
        with wrapping_forwards({block: partial(run, number) for number, block in enumerate(self._blocks)}):
            yield kept
        output = None
        for number, traced in enumerate(self._stand_ins):
            if traced != number:
                for place, before, after in zip(("device", "host"), *at_entry[traced : traced + 2], strict=True):
                    kept[place] += max(0, after - before)


def _structure_of(block: nn.Module) -> Iterator[Hashable]:
    """Yield what tells a block's kind: its modules' classes, shapes and switches, such as a sliding window."""
    for module in block.modules():
        yield type(module).__name__
        yield tuple(parameter.shape for parameter in module.parameters(recurse=False))
        yield tuple(value for value in vars(module).values() if isinstance(value, bool | str | None))
