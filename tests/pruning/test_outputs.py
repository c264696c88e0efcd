"""Comparing two models' outputs, with no framework."""

import numpy as np
import pytest

from blocksparse.pruning._measurements import measure
from blocksparse.pruning._outputs import change_of, counted

RNG = np.random.default_rng(0)
X, OLD = RNG.normal(size=(11, 5)), RNG.normal(size=(5, 6))
NEW = OLD + 0.3 * RNG.normal(size=OLD.shape)


@pytest.mark.parametrize("fill", [-np.inf, np.inf, np.nan, -1e4, -1e9, 3e38])
def test_only_real_values_for_each_sample_are_measured(fill):
    def model(weights):
        def predict(batch):
            logits = batch @ weights
            masked = logits + np.where(np.arange(6) == 2, fill, 0)
            return {("loss",): np.asarray(logits.sum()), ("anchors",): 50 * np.eye(8), ("logits",): masked}

        return predict

    old, new = (np.delete(X @ own, 2, axis=1) for own in (OLD, NEW))
    measured = measure(model(OLD), model(NEW), X)
    assert measured.output_change == pytest.approx(np.sqrt(np.square(new - old).mean()) / old.std())
    assert measured.agreement == pytest.approx(np.mean(old.argmax(1) == new.argmax(1)))


@pytest.mark.parametrize("column", [1e5 + X[:, 0], -1e5 + 1e4 * X[:, 0]])
def test_large_values_are_not_taken_for_a_mask(column):
    assert counted(np.column_stack([X, column])).all()


def test_a_mask_that_moves():
    change, counts = change_of(np.array([3.5, -np.inf, 1, 0.5]), np.array([3, 1.25, 1, -np.inf]))
    assert (change.tolist(), counts.tolist()) == ([0.5, -0.25, 0, 0], [True, True, True, False])


def test_values_that_the_pruned_model_loses_count_against_it():
    assert measure(lambda x: {(): x @ OLD}, lambda x: {(): x @ OLD * np.nan}, X).output_change > 1
