"""Transformers lose whole heads, MLP units and residual channels."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hyperprune.structure import trace
from structure.checks import check_space, randomised

WIDTH, HEADS = 24, 3


class Fused(nn.Module):
    """Its inner width follows `num_heads`. There are as many heads as there are parts of qkv."""

    def __init__(self):
        super().__init__()
        self.num_heads, self.head_dim, self.inner = HEADS, WIDTH // HEADS, WIDTH
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).view(*x.shape[:2], 3, self.num_heads, self.head_dim).permute(2, 0, 3, 1, 4)
        return self.out(
            F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(len(x), -1, self.inner)
        )


class Separate(nn.Module):
    """Three layers, products by hand, heads folded into the batch, and a learnt bias for each head."""

    def __init__(self):
        super().__init__()
        self.count, self.size = HEADS, WIDTH // HEADS
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.offsets = nn.Parameter(torch.randn(HEADS, 7, 7))

    def forward(self, x):
        n, length, _ = x.shape
        q, k, v = (
            f(x).view(n, length, self.count, self.size).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        scores = torch.einsum("nhid,nhjd->nhij", q, k) / math.sqrt(q.shape[-1]) + self.offsets
        mixed = torch.bmm(scores.softmax(-1).flatten(0, 1), v.flatten(0, 1))
        return self.out(mixed.view(n, self.count, length, self.size).transpose(1, 2).flatten(2))


class Bound(Fused):
    """Takes the size of a head from its input, so heads and residual channels can only go together."""

    def forward(self, x):
        n, length, width = x.shape
        q, k, v = (
            self.qkv(x).view(n, length, 3, self.num_heads, width // self.num_heads).permute(2, 0, 3, 1, 4)
        )
        mixed = (q @ k.mT * (width // self.num_heads) ** -0.5).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).reshape(n, length, width))


class LiteralHeads(Fused):
    """A cut would shrink each head, and silently change the softmax's scale."""

    def forward(self, x):
        q, k, v = self.qkv(x).view(*x.shape[:2], 3, 4, -1).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class SharedKeys(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.kv, self.out = nn.Linear(WIDTH, 32), nn.Linear(WIDTH, 16), nn.Linear(32, WIDTH)

    def forward(self, x):
        q, k, v = (
            part.unflatten(2, (-1, 4)).transpose(1, 2) for part in (self.q(x), *self.kv(x).chunk(2, 2))
        )
        return self.out(F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2))


class Builtin(nn.MultiheadAttention):
    def __init__(self):
        super().__init__(WIDTH, HEADS, batch_first=True)

    def forward(self, x):
        return super().forward(x, x, x)[0]


class Cross(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = nn.Linear(WIDTH, 10)
        self.attend = nn.MultiheadAttention(WIDTH, HEADS, kdim=10, vdim=10, batch_first=True)

    def forward(self, x):
        memory = self.memory(x)
        return self.attend(x, memory, memory, need_weights=False)[0]


def encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 40, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


class Transformer(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.embed = nn.Embedding(11, WIDTH)
        self.token, self.position = (
            nn.Parameter(torch.randn(1, 1, WIDTH)),
            nn.Parameter(torch.randn(7, WIDTH)),
        )
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(WIDTH), attention()) for _ in range(2))
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, words):
        x = torch.cat([self.token.expand(len(words), -1, -1), self.embed(words)], 1) + self.position
        for block in self.blocks:
            x = x + block(x)
        return self.head(x[:, 0])


@pytest.mark.parametrize(
    ("attention", "units"),
    [
        (Fused, [24, 3, 3]),
        (Separate, [24, 3, 3]),
        (Bound, [3]),
        (LiteralHeads, [24]),
        (SharedKeys, [24, 2, 2]),
        (Builtin, [3]),
        (Cross, [3, 10, 10]),
        (encoder, [4, 40, 40, 40, 40]),
    ],
)
def test_attention(attention, units):
    model = randomised(lambda: Transformer(attention))
    words = torch.randint(11, (2, 6))
    space = trace(model, words)
    assert [group.units for group in space.groups] == units, space.whole
    check_space(space, model, words)
    assert space.verify(space.sample(), words) < 1e-5  # without gradients, where torch fuses whole layers


def test_a_block_with_one_head_does_not_hold_back_the_others():
    model = randomised(lambda: Transformer(Fused))
    model.blocks[0][1].num_heads, model.blocks[0][1].head_dim = 1, WIDTH
    words = torch.randint(11, (2, 6))
    space = trace(model, words)
    assert [group.name for group in space.groups] == ["embed", "blocks.1.1.qkv"]
    check_space(space, model, words)


def test_attributes_follow_the_heads():
    model = randomised(lambda: Transformer(Fused))
    space = trace(model, torch.randint(11, (1, 6)))
    attention = space.extract(space.sample(2 / 3)).blocks[0][1]
    assert (attention.num_heads, attention.head_dim, attention.inner) == (2, 8, 16)
    assert (space.groups[1].name, space.groups[1].width) == ("blocks.0.1.qkv", 72)


class Inline(nn.Module):
    """Attention on some of a block's channels, which takes its sizes from those."""

    def __init__(self, attended):
        super().__init__()
        self.heads, self.head_dim, self.sizes = 4, attended // 4, [48 - attended, attended]
        self.first, self.last = nn.Linear(6, 48), nn.Linear(48, 2)
        self.qkv, self.out = nn.Linear(attended, 3 * attended), nn.Linear(attended, attended)

    def forward(self, x):
        kept, x = self.first(x).split(self.sizes, -1)
        n, t, c = x.shape
        q, k, v = self.qkv(x).view(n, t, 3, self.heads, self.head_dim).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(n, t, c)
        return self.last(torch.cat([kept, x + self.out(mixed)], -1))


@pytest.mark.parametrize("attended", [20, 24])
def test_attention_that_shares_a_forward_with_its_block_loses_heads(attended):
    model, x = randomised(lambda: Inline(attended)), torch.randn(2, 5, 6)
    space = trace(model, x)
    half = space.extract(space.sample())
    assert (half.heads, half.last.in_features) == (2, 24)
    check_space(space, model, x)
