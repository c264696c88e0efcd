"""The pruning package on its own. tests/keras has its results inside Keras models."""

import subprocess
import sys

import numpy as np
import pytest

from blocksparse.lut import ChannelMap
from blocksparse.pruning import GradualMasks, Kernel, Pruning


def test_it_needs_no_framework():
    script = "import sys; sys.modules.update(tensorflow=None, keras=None, torch=None); import blocksparse.pruning"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_each_kernel_gets_a_choice_and_one_step_of_progress():
    rng, steps = np.random.default_rng(0), []
    planted = rng.choice([-1, 1], (3, 32, 32)) * (np.kron(np.eye(4), np.ones((8, 8))) + 0.1)
    kernels = [Kernel(planted), Kernel(rng.standard_normal((3, 3, 3, 32))), Kernel(np.ones((3, 1, 4)), groups=4)]
    strong, stem, depthwise = Pruning(0.25, 8, "model").choose(kernels, lambda: steps.append(1))
    assert strong.channel_map == ChannelMap.grouped(32, 32, 4) and strong.why_dense is None
    assert strong.norm_kept == pytest.approx(np.sqrt(1.1**2 / (1.1**2 + 3 * 0.1**2)))
    assert (stem.channel_map.density, stem.why_dense) == (1, "only 3 input channels")
    assert depthwise.channel_map == ChannelMap.depthwise(4) and len(steps) == 3


def test_gradual_masks_only_shrink_even_if_dropped_weights_grow():
    rng = np.random.default_rng(0)
    masks = GradualMasks(Pruning(0.25, 4), [Kernel(np.ones((1, 2, 8))), Kernel(rng.standard_normal((3, 32, 32)))])
    assert list(masks.masks) == [1] and masks.masks[1].all()
    for progress in (0.25, 0.5, 1):
        before = masks.masks[1]
        masks.update([Kernel(np.ones((1, 2, 8))), Kernel(rng.standard_normal((3, 32, 32)))], progress)
        assert masks.masks[1].mean() <= 0.25 + 0.75 * (1 - progress) ** 3 and not (masks.masks[1] & ~before).any()


@pytest.mark.parametrize(("shape", "groups"), [((4,), 1), ((3, 0, 4), 1), ((3, 2, 5), 2), ((3, 2, 4), 0)])
def test_bad_kernels(shape, groups):
    with pytest.raises(ValueError, match=r"weights must be|groups must be"):
        Kernel(np.ones(shape), groups)
