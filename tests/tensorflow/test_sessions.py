"""The op objects under TensorFlow 1's behaviour, which can only be chosen when a process starts."""

from tests.tensorflow.processes import run_python


def test_a_tensorflow_1_script_runs_unchanged():
    checked = set(run_python("tests/tensorflow/v1_script.py").split())
    assert checked >= {
        "BlocksparseConv",
        "BlocksparseDeconv",
        "l2_normalize",
        "edge_bias",
        "batch_norm",
        "cwise_linear",
    }
