"""A TensorFlow 1 program that calls blocksparse as OpenAI's package documents it. Run by test_sessions.py."""

import numpy as np
import tensorflow.compat.v1 as tf

from blocksparse.conv import BlocksparseConv, BlocksparseDeconv, conv_edge_bias_init, cwise_linear
from blocksparse.norms import (
    batch_norm,
    batch_norm_grad_test,
    batch_norm_inf_test,
    batch_norm_inference,
    batch_norm_test,
)

tf.disable_v2_behavior()
random = np.random.default_rng(0)
BCK = [[[0, 1, 2], [0, 1]], [[2, 3], [2, 3, 4]]]


def draw(shape):
    return random.uniform(-1, 1, shape).astype(np.float32)


def check(name, results, expected):
    for got, want in zip(results, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, err_msg=name, strict=True)
    print(name)


def convolution(session, kind):
    op = kind(BCK, (3, 3), (6, 5), strides=(2, 2), debug=True)
    F, U = ([draw(op.f_shape(block)) for block in range(op.blocks)] for _ in range(2))
    I, E, gain = draw(op.i_shape(2)), draw(op.o_shape(2)), draw(op.normSize)
    f = tf.get_variable(kind.__name__, initializer=op.collapse_filter(F, np.float32))
    g = tf.Variable(gain)
    x = tf.placeholder(tf.float32, op.i_shape(None))
    y, unit = op(f, x), op.l2_normalize(f, gain=g)
    session.run(tf.global_variables_initializer())
    results = session.run([y, *tf.gradients(y, [f, x], E)], {x: I})
    check(kind.__name__, results, [op.fprop_test(F, I), op.updat_test(E, I), op.bprop_test(F, E)])
    results = session.run([unit, *tf.gradients(unit, [f, g], op.collapse_filter(U))])
    check("l2_normalize", results, [op.l2_normalize_test(F, gain), *op.l2_normalize_grad_test(F, U, gain)])

    anything = tf.placeholder(tf.float32, [None] * 5)
    session.run(tf.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(op(f, anything) * E)), {anything: I})
    check("minimize", [session.run(f)], [op.collapse_filter(F) - np.float32(0.1) * op.updat_test(E, I)])


def edge_bias(session):
    x, w = tf.placeholder(tf.float32, [None, 5, 6, 2]), tf.constant(draw((3, 3, 2, 4)))
    y = tf.nn.conv2d(x, w, [1, 1, 1, 1], "SAME")
    op = conv_edge_bias_init(y, x, w, [1, 1, 1, 1], "SAME", data_format="NHWC")
    G, B, E = draw(op.shape), draw(op.shape), draw((2, 5, 6, 4))
    g, b = tf.constant(G), tf.constant(B)
    z = op(y, g, b)
    Y, *results = session.run([y, z, *tf.gradients(z, [y, g, b], E)], {x: draw((2, 5, 6, 2))})
    check("edge_bias", results, [op.edge_bias_test(Y, G, B), *op.edge_bias_grad_test(E, Y, G)])


def per_channel(session):
    X, E, G, B = draw((2, 3, 4, 5)), draw((2, 3, 4, 5)), draw(3), draw(3)
    x, g, b = tf.placeholder(tf.float32, [None, 3, 4, 5]), tf.constant(G), tf.constant(B)
    y, m, v = batch_norm(x, g, b)
    Y, M, V = batch_norm_test(X, G, B)
    results = session.run([y, m, v, *tf.gradients(y, [x, g, b], E), batch_norm_inference(x, b, g, M, V)], {x: X})
    check("batch_norm", results, [Y, M, V, *batch_norm_grad_test(E, X, G, M, V), batch_norm_inf_test(X, B, G, M, V)])
    expected = np.maximum(X * G[:, None, None] + B[:, None, None], 0)
    check("cwise_linear", [session.run(cwise_linear(x, g, b, relu=True), {x: X})], [expected])


with tf.Session() as session:
    convolution(session, BlocksparseConv)
    convolution(session, BlocksparseDeconv)
    edge_bias(session)
    per_channel(session)
