"""Training on `tf.distribute` ends at the weights of one device."""

import runpy

import numpy as np
import tensorflow as tf

from tests.tensorflow.oracle import assert_all_close
from tests.tensorflow.processes import ROOT, run_python
from tests.tensorflow.twins import fit, sequential, twin_layers, weights_of

MIRRORED = """
import sys
import numpy as np, tensorflow as tf

# Before anything runs, and so before the other imports.
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

from tests.tensorflow.twins import fit, sequential, twin_layers, weights_as_in_keras

strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
with strategy.scope():
    layers, _ = twin_layers(kernel_regularizer="l2", kernel_constraint="max_norm")
    fit(sequential(layers), batch_size=4)
first, second = strategy.experimental_local_results(layers[1].kernel.value)
assert first.device != second.device and np.array_equal(first, second)
np.savez(sys.argv[1], *weights_as_in_keras(layers))
"""


def test_fit_on_two_mirrored_devices(tmp_path):
    run_python("-c", MIRRORED, tmp_path / "weights.npz")
    _, stock = twin_layers(kernel_regularizer="l2", kernel_constraint="max_norm")
    fit(sequential(stock), batch_size=4)
    assert_all_close(np.load(tmp_path / "weights.npz").values(), weights_of(stock), 1e-5)


def test_the_example_on_two_worker_processes(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    example = runpy.run_path(str(ROOT / "examples" / "multi_worker.py"))
    alone = example["train"](tf.distribute.get_strategy())
    assert np.abs(alone[0] - example["build_model"]().get_weights()[0]).max() > 1e-3
    first, second = example["train_on_local_workers"]()
    assert_all_close(first, alone, 1e-5)
    assert_all_close(second, first, 0)
