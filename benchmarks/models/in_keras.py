"""The stock network and ours, in `tf.function`."""

from functools import lru_cache
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from blocksparse import densify, for_inference, sparsify

from ..keras_calls import configure
from ..problem import Call
from .case import LEARNING_RATE, PASSES, Case, Job, images
from .networks import fit_statistics, steps_of, stock

__all__ = ["build", "configure"]


@lru_cache(maxsize=1)
def ours(case: Case) -> keras.Model:
    if case.saved:
        return keras.saving.load_model(case.saved)
    model: keras.Model = sparsify(stock(case.network), case.density, case.block, fuse=True, verbose=False)
    if case.density:
        fit_statistics(model)
    return model


def build(job: Job, name: str) -> dict[str, Call]:
    model = ours(job.case) if name in ("ours", "for_inference") else stock(job.case.network)
    infer = for_inference(model) if name == "for_inference" else tf.function(model)
    model.compile(keras.optimizers.SGD(LEARNING_RATE), keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    def call(pass_name: str, batch: int) -> Call:
        x, labels = tf.constant(images(batch)), np.arange(batch)
        if pass_name.startswith("step"):
            return Call(lambda: model.train_on_batch(x, labels), lambda loss: [np.array([loss], np.float32)])
        return Call(lambda: infer(x), lambda y: [y.numpy()])

    def in_stock_layers() -> Any:
        """What the passes must give."""
        twin = densify(model) if name == "ours" and (job.case.density or job.case.saved) else stock(job.case.network)
        logits = [twin(images(batch), training=False).numpy() for batch in (1, 8)]
        if len(job.case.targets) < len(PASSES):
            return logits
        before = twin.get_weights()
        loss = model.loss(np.arange(8), twin(images(8), training=True))
        twin.set_weights(before)
        return [*logits, np.array([loss], np.float32)]

    extras = {"answers": Call(in_stock_layers, list), "steps": Call(lambda: steps_of(model), list)}
    return {pass_name: call(pass_name, batch) for pass_name, batch in PASSES.items()} | extras
