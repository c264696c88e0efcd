"""Random weights under the names of timm's ResNet-50, for a network a quarter as wide."""

import numpy as np


def random_weights():
    rng, weights = np.random.default_rng(0), {}

    def add(name, norm, inputs, outputs, size):
        weights[f"{name}.weight"] = rng.normal(0, (inputs * size**2) ** -0.5, (outputs, inputs, size, size))
        weights.update({f"{norm}.{part}": rng.uniform(0.5, 1.5, outputs) for part in ("weight", "running_var")})
        weights.update({f"{norm}.{part}": rng.normal(0, 0.1, outputs) for part in ("bias", "running_mean")})

    channels = 16
    add("conv1", "bn1", 3, channels, 7)
    for stage, depth in enumerate((3, 4, 6, 3), 1):
        width = 8 << stage
        add(f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1", channels, 4 * width, 1)
        for unit in (f"layer{stage}.{index}" for index in range(depth)):
            for number, shape in enumerate([(channels, width, 1), (width, width, 3), (width, 4 * width, 1)], 1):
                add(f"{unit}.conv{number}", f"{unit}.bn{number}", *shape)
            channels = 4 * width
    weights |= {"fc.weight": rng.standard_normal((10, channels)), "fc.bias": rng.standard_normal(10)}
    return {name: array.astype(np.float32) for name, array in weights.items()}
