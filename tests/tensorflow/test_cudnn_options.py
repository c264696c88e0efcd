"""cuDNN's options reach every op of a layer, its gradients and its saved forms."""

import logging

import keras
import pytest
import tensorflow as tf

from blocksparse import BlocksparseConv, CudnnRule, layers
from blocksparse.tensorflow.library import raw_ops
from tests.cuda.routed import FROM_4_CHANNELS, MIXED, routed

OPTIONS = {"cudnn_prefer": "limited_workspace", "workspace_byte_limit": 2**40, "cudnn_rule": FROM_4_CHANNELS}
ATTRIBUTES = ("route_tables", "cudnn_prefer", "workspace_byte_limit")
CHOSEN = dict.fromkeys(("Fprop", "Bprop", "Updat"), (routed().route_bytes, b"limited_workspace", 2**40))


def attributes_in(function, *specs):
    """Of each pass in the function and its gradients, fused or not."""

    def with_gradients(*tensors):
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            outputs = function(*tensors)
        return tape.gradient(outputs, [*tensors, *tape.watched_variables()])

    graph = tf.function(with_gradients, autograph=False).get_concrete_function(*specs).graph.as_graph_def()
    nodes = [*graph.node, *(node for own in graph.library.function for node in own.node_def)]
    return {
        (node.op[-5:], (node.attr[ATTRIBUTES[0]].s, node.attr[ATTRIBUTES[1]].s, node.attr[ATTRIBUTES[2]].i))
        for node in nodes
        if node.op.startswith("Blocksparse")
    }


@pytest.mark.parametrize("size", [(5, 6), (None, None)], ids=["static size", "any size"])
def test_a_layer_and_its_saved_forms(tmp_path, size):
    model = keras.Sequential([keras.Input((*size, 24)), layers.BlocksparseConv(MIXED, (3, 2), **OPTIONS)])
    spec = tf.TensorSpec((None, *size, 24))
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "exported", input_signature=[spec], verbose=False)
    reloaded, exported = keras.saving.load_model(tmp_path / "model.keras"), tf.saved_model.load(tmp_path / "exported")
    assert {name: getattr(reloaded.layers[0], name) for name in OPTIONS} == OPTIONS
    for function in (model, reloaded, exported.serve):
        assert attributes_in(function, spec) == set(CHOSEN.items())


def test_an_op_object(caplog):
    with caplog.at_level(logging.INFO, "blocksparse"):
        op = BlocksparseConv(MIXED, (3, 2), (5, 6), debug=True, **OPTIONS)
    assert "on a GPU, 3 of 5 blocks (1, 2, 4): cuDNN, on copies" in caplog.text
    assert "on a GPU, 2 of 5 blocks (0, 3): own kernels: cuDNN would need copies" in caplog.text
    assert op.routing.calls == ((1, 4), (2,))
    assert attributes_in(op, tf.TensorSpec([op.sizeF]), tf.TensorSpec(op.i_shape(1))) == set(CHOSEN.items())


def test_an_op_without_the_attributes_gets_the_layers_defaults():
    layer = layers.BlocksparseConv(MIXED, 3)
    layer.build((None, None, 24))
    older = {name: value for name, value in layer._op.any_size.attributes().items() if name not in ATTRIBUTES}
    spec = tf.TensorSpec((1, 5, 24))
    got = attributes_in(lambda images: raw_ops.blocksparse_fprop(images, layer.kernel.value, [], **older), spec)
    assert got == attributes_in(layer, spec) == {(name, (b"", b"fastest", 512 * 2**20)) for name in CHOSEN}
    assert layer.get_config()["cudnn_rule"] is None


@pytest.mark.parametrize("rule", [128, vars(CudnnRule()), CudnnRule])
def test_a_bad_rule_is_named(rule):
    with pytest.raises(ValueError, match="cudnn_rule must be"):
        layers.BlocksparseConv(MIXED, 3, cudnn_rule=rule)
    with pytest.raises(ValueError, match="cudnn_rule must be"):
        BlocksparseConv(MIXED, (3,), (8,), cudnn_rule=rule)
