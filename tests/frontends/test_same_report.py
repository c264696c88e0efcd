"""One network, in Keras and in PyTorch, gets one conversion."""

import dataclasses

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("tensorflow")

import resnet50  # noqa: E402
import resnet50_torch  # noqa: E402
import resnet50_weights  # noqa: E402

import blocksparse.torch  # noqa: E402


def test_tensorflow_and_pytorch_give_the_same_report(monkeypatch):
    for module in resnet50_weights, resnet50_torch:
        monkeypatch.setattr(module, "DEPTHS", (2, 1, 1, 1))
    weights, rng = resnet50_weights.random_weights(64), np.random.default_rng(0)
    for name in (name for name in weights if name.endswith("conv1.weight")):  # which makes regrouping pay
        weights[name] *= rng.uniform(0, 2, (len(weights[name]), 1, 1, 1)).astype(np.float32) ** 2
    images = rng.standard_normal((2, 32, 32, 3), np.float32)
    tensor, options = torch.from_numpy(images).movedim(-1, 1), {"fuse": True, "verbose": False, "return_report": True}

    in_keras, first = blocksparse.sparsify(resnet50.keras_model(weights, 32), 0.25, **options)
    in_torch, second = blocksparse.torch.sparsify(
        resnet50_torch.ResNet50(weights), 0.25, example_inputs=(tensor,), **options
    )

    def rows(report):
        """But for the frameworks' own names, and for the padding that only Keras needs a layer for."""
        return {
            row.name.replace(".", "_"): dataclasses.replace(
                row, name="", folded=(), fused=tuple(role for role in row.fused if role != "padding")
            )
            for row in report.layers
        }

    assert rows(first) == rows(second) and any(row.regrouped for row in first.layers)
    with torch.no_grad():
        np.testing.assert_allclose(in_torch(tensor), in_keras(images), rtol=1e-3, atol=1e-3)
