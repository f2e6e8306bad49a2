"""Random trees of awkward modules."""

from hypothesis import strategies as st
from torch import nn

from tests.offloading.nets import KINDS, WIDTH, Routed, linear


def build(tree):
    if isinstance(tree, tuple):
        routed, children = tree[0], [build(child) for child in tree[1]]
        return Routed(children) if routed else nn.Sequential(*children, nn.LayerNorm(WIDTH))
    return tree()


TREES = st.recursive(
    st.sampled_from([linear, *KINDS]),
    lambda inner: st.tuples(st.booleans(), st.lists(inner, min_size=2, max_size=4)),
    max_leaves=7,
)
