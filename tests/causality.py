"""Layers that read only the past, in each spelling, and a check that the future cannot reach it on any back end."""

import numpy as np

from blocksparse.lut import ChannelMap, Plan, Window
from tests.cases import DTYPES

# The window, the image's size, and which of its axes is time.
CAUSAL_LAYERS = {
    "3 taps": (Window(3, padding="causal"), (64,), 0),
    "5 taps, dilated": (Window(5, dilations=2, padding="causal"), (64,), 0),
    "padded by an earlier op": (Window(3), (64,), 0),
    "padded at both ends, to be cropped": (Window(3, padding=[(2, 2)]), (64,), 0),
    "delayed": (Window(3, padding=[(3, -1)]), (64,), 0),
    "in frames": (Window(4, 2, padding=[(2, 0)]), (64,), 0),
    "rows": (Window((3, 3), padding=[(2, 0), (1, 1)]), (16, 14), 0),
    "columns": (Window((3, 3), padding=[(1, 1), (2, 0)]), (14, 16), 1),
    "behind a transposed layer": (Window((4, 3), (2, 1), padding=[(0, 2), (1, 1)]), (32, 14), 0),
    "video": (Window((3, 3, 3), padding=[(2, 0), (1, 1), (1, 1)]), (10, 8, 8), 0),
    "an image that an earlier op has padded": (Window((3, 3)), (18, 16), 0),
    "rows that an earlier op has padded": (Window((3, 3), padding=[(0, 0), (1, 1)]), (18, 14), 0),
    "columns that an earlier op has padded": (Window((3, 3), padding=[(1, 1), (0, 0)]), (14, 18), 1),
    "rows that an earlier op has padded in part": (Window((3, 3), padding=[(1, 0), (1, 1)]), (17, 14), 0),
    "padded rows, dilated": (Window((3, 3), dilations=2, padding=[(0, 0), (2, 2)]), (24, 14), 0),
    "padded rows, strided": (Window((5, 5), 2), (36, 20), 0),
    "rows in frames": (Window((3, 3), 2, padding=[(1, 0), (1, 1)]), (32, 16), 0),
    "rows in frames, to be cropped": (Window((4, 3), (2, 1), padding=[(2, 2), (1, 1)]), (32, 14), 0),
    "a padded video": (Window((3, 3, 3), padding=[(1, 1), (0, 0), (1, 1)]), (4, 18, 8), 1),
}


def causal_plan(name, channels, rule=None):
    window, size, time = CAUSAL_LAYERS[name]
    return Plan(ChannelMap.grouped(channels, channels, 1), window.on(size), rule), time


def check_causality(plan, time, dtype="float32", channels_last=True):
    """Spoils each end of each pass's source in turn. The results that read none of it must keep their bits."""
    axis, rng = plan.plan.geometry.axes[time - plan.plan.geometry.rank], np.random.default_rng(0)
    taps = np.arange(axis.output_size)[:, None] * axis.stride + np.arange(axis.filter_size) * axis.dilation
    reads = (taps[..., None] - axis.pad_before == np.arange(axis.input_size)).any(axis=1)  # outputs by inputs

    def run(pass_name, *arrays):
        if channels_last:
            return plan.run(pass_name, *arrays)
        arrays = (np.ascontiguousarray(np.moveaxis(a, -1, 1)) if a.ndim > 1 else a for a in arrays)
        result = plan.run(pass_name, *arrays, channels_last=False)
        return np.moveaxis(result, 1, -1) if result.ndim > 1 else result

    def changed(images, steps, value):
        images = images.copy()
        np.moveaxis(images, 1 + time, 0)[steps] = value
        return images

    for pass_name, links in ("fprop", reads), ("bprop", reads.T):
        source, weights = (rng.standard_normal(s).astype(DTYPES[dtype]) for s in plan.shapes(pass_name, 2)[:2])
        clean, is_late = run(pass_name, source, weights), np.arange(links.shape[1]) > links.shape[1] // 2
        for spoilt, value in (is_late, -9999), (is_late, np.nan), (~is_late, -9999):
            spared = ~links[:, spoilt].any(axis=1)
            result = run(pass_name, changed(source, spoilt, value), weights)
            assert spared.any()
            np.testing.assert_array_equal(*(own.compress(spared, 1 + time) for own in (result, clean)))

    # Steps that a loss leaves out add nothing to the filter's gradient.
    images, gradient = (rng.standard_normal(s).astype(DTYPES[dtype]) for s in plan.shapes("updat", 2)[:2])
    is_late = np.arange(axis.input_size) > axis.input_size // 2
    gradient = changed(gradient, reads[:, is_late].any(axis=1), 0)
    np.testing.assert_array_equal(
        run("updat", changed(images, is_late, -9999), gradient), run("updat", images, gradient)
    )
