"""Replaces each placeholder with its item's units, and with the family's own text around them.

A unit may take thousands of tokens, all alike. So it is written as one token, which is repeated
after tokenizing. That keeps it cheap to try many frame counts when fitting a video.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tectum.gateway.media.items import Layout, UnitOrigin, unit_shapes
from tectum.gateway.media.processor import ProcessedItem
from tectum.gateway.prompt.placeholders import SplitPrompt
from tectum.gateway.prompt.prompt import PlacedUnit
from tectum.models.planner import Planner


@dataclass(frozen=True)
class PlaceholderExpander:
    """Its methods take layouts and items in the order of the request."""

    planner: Planner[Any]
    prompt: SplitPrompt
    item_indices: Sequence[int]  # The item that goes in each placeholder.

    def count_tokens(self, layouts: Sequence[Layout]) -> int:
        shapes = [shape for layout in layouts for shape in unit_shapes(layout)]
        repeats = sum(self.planner.tokens_for(shape) - 1 for shape in shapes)
        return len(self._tokenize(layouts)) + repeats

    def expand(self, items: Sequence[ProcessedItem]) -> tuple[NDArray[np.int32], list[PlacedUnit]]:
        """The prompt's token ids, and where each unit stands among them."""
        token_ids = np.array(self._tokenize([item.units.layout for item in items]), dtype=np.int32)
        unit_token_ids: list[Any] = [
            self.prompt.tokenizer.backend.token_to_id(token)
            for token in self.planner.unit_tokens.values()
        ]
        unit_positions = iter(np.flatnonzero(np.isin(token_ids, unit_token_ids)).tolist())

        counts = np.ones_like(token_ids)
        units = []
        shift = 0  # How far the repeats of earlier units move this one.
        for item_index in self.item_indices:
            processed = items[item_index]
            for index, shape in enumerate(unit_shapes(processed.units.layout)):
                position = next(unit_positions)
                origin = UnitOrigin(processed.item, index, processed.units.pixel_hashes[index])
                units.append(PlacedUnit(position + shift, shape, origin))
                count = self.planner.tokens_for(shape)
                counts[position] = count
                shift += count - 1
        return token_ids.repeat(counts), units

    def _tokenize(self, layouts: Sequence[Layout]) -> list[int]:
        """The prompt's token ids, with one token for each unit."""
        replacements = []
        for item_index, kind in zip(self.item_indices, self.prompt.kinds, strict=True):
            unit_token = self.planner.unit_tokens[kind]
            pieces = (p if isinstance(p, str) else unit_token for p in layouts[item_index])
            replacements.append("".join(pieces))
        return self.prompt.tokenize(replacements)
