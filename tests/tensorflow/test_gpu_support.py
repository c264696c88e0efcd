"""What can be seen of the GPU support without a GPU."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import tensorflow as tf
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

from blocksparse import BlocksparseConv, core, layers
from blocksparse.tensorflow import library
from tests.tensorflow.oracle import RAGGED

ROOT = Path(__file__).parents[2]


def kernels(op, device):
    return [kernel for kernel in get_registered_kernels_for_op(op).kernel if kernel.device_type == device]


@pytest.mark.parametrize(("name", "on_host"), [("Fprop", []), ("Bprop", ["image_size"]), ("Updat", [])])
def test_the_ops_list_a_gpu_kernel_if_the_core_has_cuda_code(name, on_host):
    listed = [list(kernel.host_memory_arg) for kernel in kernels(f"Blocksparse{name}", "GPU")]
    assert listed == ([on_host] if core.cuda_architectures() else [])


WITHOUT_CUDA = """
import tensorflow as tf
from tensorflow.python.eager.context import context
from tensorflow.python.framework.kernels import get_registered_kernels_for_op
import blocksparse.layers, blocksparse.conv

assert context()._physical_devices is None, "the import looked for devices"
devices = sorted(kernel.device_type for kernel in get_registered_kernels_for_op("BlocksparseFprop").kernel)
assert devices == ["CPU", "XLA_CPU_JIT", "XLA_GPU_JIT"]
"""


def test_a_core_without_cuda_code_lists_no_gpu_kernel_and_the_import_looks_for_no_device(tmp_path):
    source, built = 'extern "C" const char* bs_cuda_architectures() { return ""; }', tmp_path / "no_cuda.so"
    subprocess.run(["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", built], input=source, text=True, check=True)
    environment = os.environ | {"LD_PRELOAD": str(built)}
    done = subprocess.run([sys.executable, "-c", WITHOUT_CUDA], cwd=ROOT, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize(("code", "gpus", "count"), [([], ["a GPU"], 1), ([], [], 0), (["sm_90"], ["a GPU"], 0)])
def test_a_build_for_the_cpu_warns_once_of_an_unused_gpu(monkeypatch, code, gpus, count):
    monkeypatch.setattr(library, "cuda_architectures", lambda: code)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: gpus)
    library.warn_of_an_unused_gpu.cache_clear()
    op = BlocksparseConv(RAGGED, (3,), (8,))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tf.function(op)(tf.zeros(op.sizeF), tf.zeros(op.i_shape(1)))
        layers.BlocksparseConv(RAGGED, 3)(tf.zeros([1, 8, 6]))
    messages = [str(warning.message) for warning in caught if "without CUDA" in str(warning.message)]
    assert len(messages) == count
    assert all("nvcc" in message and "-f src/Makefile" in message for message in messages)


@pytest.mark.parametrize(
    ("code", "gpus", "xla"), [([], ["a GPU"], False), ([], [], True), (["sm_90"], ["a GPU"], True)]
)
def test_keras_may_pick_xla_unless_the_build_has_no_code_for_the_gpu(monkeypatch, code, gpus, xla):
    monkeypatch.setattr(library, "cuda_architectures", lambda: code)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: gpus)
    assert layers.BlocksparseConv(RAGGED, 3).supports_jit == xla


def traced_gradient(shape, dtype):
    layer = layers.BlocksparseConv(RAGGED, 3, activation="relu", dtype=dtype)
    layer.build(shape)

    @tf.function(input_signature=[tf.TensorSpec(shape, dtype)])
    def gradients(images):
        with tf.GradientTape() as tape:
            tape.watch(images)
            outputs = layer(images)
        return tape.gradient(outputs, [images, *layer.trainable_weights])

    return gradients.get_concrete_function().graph


@pytest.mark.parametrize("shape", [(2, 8, 6), (None, None, 6)])
def test_sizes_that_the_host_reads_are_computed_there(shape):
    ops = traced_gradient(shape, "float32").get_operations()
    read = [op.inputs[2 if op.type.endswith("Bprop") else 0] for op in ops if op.type.endswith(("Bprop", "If"))]
    assert [tensor.device for tensor in read] == ["/device:CPU:0"] * (1 if shape[0] else 2)


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this TensorFlow has no GPU kernels")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_the_stock_ops_of_the_gradient_have_gpu_kernels(dtype):
    definition = traced_gradient((None, None, 6), dtype).as_graph_def()
    nodes = [*definition.node, *(node for function in definition.library.function for node in function.node_def)]
    assert {"ReluGrad", "BiasAddGrad", "Sum"} <= {node.op for node in nodes}
    for node in nodes:
        if node.op != "Placeholder" and not node.op.startswith("Blocksparse"):
            assert any(
                all(node.attr[own.name].type in own.allowed_values.list.type for own in kernel.constraint)
                for kernel in kernels(node.op, "GPU") + kernels(node.op, "DEFAULT")
            ), node
