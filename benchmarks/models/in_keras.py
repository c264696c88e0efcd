"""The stock network and ours, in `tf.function`."""

from functools import lru_cache
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from blocksparse import densify, for_inference, sparsify

from ..keras_calls import configure
from ..problem import Call
from . import networks
from .case import LEARNING_RATE, PASSES, Case, Job, answer_to, images
from .keras_models import fit_statistics, model_of, steps_in

__all__ = ["build", "configure"]


@lru_cache(maxsize=1)
def stock(case: Case) -> keras.Model:
    return keras.saving.load_model(case.network) if case.saved else model_of(networks.stock(case.network))


@lru_cache(maxsize=1)
def ours(case: Case) -> keras.Model:
    if case.saved:
        return keras.saving.load_model(case.saved)
    model: keras.Model = sparsify(stock(case), case.density, case.block, fuse=True, verbose=False)
    if case.density:
        fit_statistics(model)
    return model


def build(job: Job, name: str) -> dict[str, Call]:
    is_ours = name.startswith("ours")
    model = ours(job.case) if is_ours else stock(job.case)
    infer = for_inference(model) if name.endswith("for_inference") else tf.function(model)
    model.compile(keras.optimizers.SGD(LEARNING_RATE), keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    def call(pass_name: str, batch: int) -> Call:
        x, labels = tf.constant(images(batch)), np.arange(batch)
        if pass_name.startswith("step"):
            return Call(lambda: model.train_on_batch(x, labels), lambda loss: [np.array([loss], np.float32)])
        return Call(lambda: infer(x), lambda y: [y.numpy()])

    def answer(pass_name: str, batch: int) -> Call:
        def in_stock_layers() -> Any:
            twin = densify(model) if is_ours and (job.case.density or job.case.saved) else stock(job.case)
            if not pass_name.startswith("step"):
                return twin(images(batch), training=False).numpy()
            before = twin.get_weights()
            loss = model.loss(np.arange(batch), twin(images(batch), training=True))
            twin.set_weights(before)
            return np.array([loss], np.float32)

        return Call(in_stock_layers, lambda result: [result])

    calls = {pass_name: call(pass_name, batch) for pass_name, batch in PASSES.items()}
    answers = {answer_to(pass_name): answer(pass_name, batch) for pass_name, batch in PASSES.items()}
    return calls | answers | {"steps": Call(lambda: steps_in(model), list)}
