"""Trains a sparse denoising autoencoder on `MultiWorkerMirroredStrategy`.

    python examples/multi_worker.py

starts two workers on this machine, and compares their weights with those of one device. On a cluster, set `TF_CONFIG`
and run `python examples/multi_worker.py --worker weights.npz` on each machine.

The loop is written out because Keras 3's `fit` does not work with this strategy, whatever the layers.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from blocksparse import ChannelMap, layers

WORKERS, BATCH, STEPS = 2, 16, 20
IMAGE_SHAPE = (8, 8, 16)

Weights = list[NDArray[np.float32]]


def build_model() -> Any:
    encoder, decoder = ChannelMap.grouped(16, 32, groups=4), ChannelMap.shuffled(32, 16, groups=4)
    options: dict[str, Any] = {"strides": 2, "padding": "same", "kernel_initializer": keras.initializers.HeNormal(0)}
    return keras.Sequential(
        [
            keras.Input(IMAGE_SHAPE),
            layers.BlocksparseConv(encoder, 3, activation="tanh", **options),
            layers.BlocksparseConvTranspose(decoder, 4, **options),
        ]
    )


def own_batches(context: Any) -> Any:
    """This worker's share of each batch of (noisy, clean) images."""
    random = np.random.default_rng(0)
    clean = np.sin(random.uniform(0, 0.5, (STEPS * BATCH, *IMAGE_SHAPE)).cumsum(1).cumsum(2) / 4).astype(np.float32)
    noisy = clean + 0.3 * random.standard_normal(clean.shape, np.float32)
    samples = tf.data.Dataset.from_tensor_slices((noisy, clean))
    own = samples.shard(context.num_input_pipelines, context.input_pipeline_id)
    return own.batch(context.get_per_replica_batch_size(BATCH))


def train(strategy: Any) -> Weights:
    with strategy.scope():
        model, optimizer = build_model(), keras.optimizers.SGD(0.1, momentum=0.9)
        optimizer.build(model.trainable_weights)

    def replica_step(noisy: Any, clean: Any) -> None:
        with tf.GradientTape() as tape:
            errors = tf.reduce_mean(tf.square(model(noisy) - clean), axis=(1, 2, 3))
            loss = tf.nn.compute_average_loss(errors, global_batch_size=BATCH)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    step = tf.function(lambda batch: strategy.run(replica_step, batch), autograph=False)
    batches = iter(strategy.distribute_datasets_from_function(own_batches))
    for _ in range(STEPS):
        step(next(batches))
    weights: Weights = model.get_weights()
    return weights


def train_on_local_workers() -> list[Weights]:
    """Runs this file as each worker of a cluster on loopback, and returns the weights of each."""
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(WORKERS)]
        cluster = {"worker": [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        paths, workers = [folder / f"{index}.npz" for index in range(WORKERS)], []
        for index, path in enumerate(paths):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            environment = os.environ | {"TF_CONFIG": config, "no_grpc_proxy": "127.0.0.1", "CUDA_VISIBLE_DEVICES": ""}
            worker = subprocess.Popen([sys.executable, __file__, "--worker", str(path)], env=environment)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        # A worker whose peer has died would wait for it, so watch them all.
        while (codes := [worker.poll() for worker in workers]) != [0] * WORKERS:
            if any(codes):
                raise RuntimeError(f"a worker failed; the exit codes are {codes}")
            time.sleep(0.1)
        return [list(np.load(path).values()) for path in paths]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--worker", metavar="FILE", help="train as the worker in TF_CONFIG, and save the weights")
    if path := parser.parse_args().worker:
        np.savez(path, *train(tf.distribute.MultiWorkerMirroredStrategy()))
        return
    alone = train(tf.distribute.get_strategy())
    for index, weights in enumerate(train_on_local_workers()):
        difference = max(np.abs(ours - theirs).max() for ours, theirs in zip(weights, alone, strict=True))
        print(f"worker {index}: after {STEPS} steps, the weights differ from one device's by at most {difference:.1e}")


if __name__ == "__main__":
    main()
