"""Operations on a streamed weight, under CUDA's kernels and its own rules for autocast."""

import pytest
import torch

import tracereel
from tests.offloading.nets import linear
from tests.offloading.operation_sweep import MODES, entered
from tests.offloading.tables import USES, tables
from tests.offloading.views import VIEWS, as_kernels_see_it, givers

pytestmark = pytest.mark.gpu
GPU = "cuda:0"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("use", USES)
def test_a_streamed_weight_gives_what_a_plain_one_does(use, mode):
    x, streamed, whole = torch.randn(4, 32, device=GPU), tables(True, GPU)[2], tables(False, GPU)[2]
    with entered(mode, "cuda"):
        try:
            expected = USES[use](x, whole)
        except RuntimeError as error:  # such as an SVD of what autocast has made half
            pytest.skip(f"torch refuses this for a plain tensor too: {error}")
        torch.testing.assert_close(USES[use](x, streamed), expected, rtol=0, atol=0)


@pytest.mark.parametrize("view", VIEWS)
@torch.no_grad()
def test_a_view_that_a_layer_returns_keeps_its_strides_and_alignment(view):
    net, twin = tracereel.offload(givers(linear), "40%", device=GPU), givers(linear).to(GPU)
    ours, theirs = ([layer(VIEWS[view]) for layer in each] for each in (net, twin))
    assert list(map(as_kernels_see_it, ours)) == list(map(as_kernels_see_it, theirs))
