"""Python drops an exception that is raised in a callback from C, so a Ctrl-C must never find itself in one."""

import gc
import signal

import numpy as np
import pytest

from blocksparse.core import CorePlan
from blocksparse.lut import ChannelMap
from tests.cases import make_plan


def test_every_interrupt_of_a_run_on_two_threads_arrives():
    plan, rng = CorePlan(make_plan(ChannelMap.grouped(32, 32, 2), (3, 3), (28, 28))), np.random.default_rng(0)
    arrays = [np.ones(shape, np.float32) for shape in plan.shapes("fprop", 4)[:2]]
    assert "on 2 threads" in plan.explain("fprop", batch=4, dtype="float32", threads=2)
    plan.run("fprop", *arrays, threads=2)
    handled = []

    def interrupt(*_):
        handled.append(True)
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, interrupt)
    gc.disable()  # JAX, if another test has loaded it, runs Python during a collection, where exceptions are lost
    try:
        for _ in range(60):
            handled.clear()
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 2e-3))
                while not handled:
                    plan.run("fprop", *arrays, threads=2)
    finally:
        gc.enable()
        signal.signal(signal.SIGALRM, before)
