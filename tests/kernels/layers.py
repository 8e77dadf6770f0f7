"""Random weights, recurrent layers and room for their states, for the tests of the kernels."""

import itertools

import torch

from tectum_kernels import NO_STATE, DeltaRuleWeights, Fp8Weight, Int4Weight, StateBatch, StatePages

OFFSET = 48


class Convolution:
    def __init__(self, width=4, channels=530):
        self.weight = torch.randn(width, channels) / 2
        self.inputs, self.floats = channels, (width - 1) * channels

    def __call__(self, side, x, state, batch):
        return side.causal_conv1d(x, self.weight, state, batch)


class DeltaRule:
    def __init__(self, key_heads=2, value_heads=4, key_size=12, value_size=20):
        # From heads that remember hundreds of rows to heads that forget at once.
        rates = torch.logspace(-2, 1, value_heads)
        self.weights = DeltaRuleWeights(rates, torch.randn(value_heads), key_size)
        self.widths = [key_heads * key_size] * 2 + [value_heads * value_size] + [value_heads] * 2
        self.inputs, self.floats = sum(self.widths), value_heads * key_size * value_size

    def __call__(self, side, x, state, batch):
        return side.gated_delta_rule(
            *x.split_with_sizes(self.widths, 1), self.weights, state, batch
        )


class NanStates:
    """Room for some states, in scattered blocks that start as NaN."""

    def __init__(self, layer, count, page_size=80, block_pages=3):
        blocks = -(-(OFFSET + layer.floats) // (block_pages * page_size))
        memory = torch.full([block_pages, count * blocks, page_size], torch.nan)
        self.pages = StatePages(memory, OFFSET)
        # The last table is what the index NO_STATE finds.
        self.tables = torch.full([count + 1, blocks], NO_STATE, dtype=torch.int32)
        self.tables[:count] = torch.randperm(count * blocks).view(count, blocks)

    def batch(self, *sequences):
        """Each sequence is its count of rows, and the numbers of its source and its target."""
        rows, sources, targets = map(list, zip(*sequences, strict=True))
        starts = torch.tensor([0, *itertools.accumulate(rows)], dtype=torch.int32)
        return StateBatch(starts, self.tables[sources], self.tables[targets], max(rows))

    def bits(self, number):
        return self.pages.memory[:, self.tables[number]].view(torch.int32)


def int4_weight(outputs, inputs, group_size):
    levels, zeros = (torch.randint(16, (outputs, n)).byte() for n in (inputs, inputs // group_size))
    return Int4Weight(levels, zeros, (torch.randn(zeros.shape) / 100).half().float())


def fp8_weight(outputs, inputs, group_size):
    values = (100 * torch.randn(outputs, inputs)).clamp(-448, 448).to(torch.float8_e4m3fn)
    groups = len(range(0, inputs, group_size))
    return Fp8Weight(values, torch.randn(outputs, groups) / 2500, group_size)
