"""Checks and times all contenders on one case."""

import time
from collections.abc import Callable
from functools import cache, partial

from blocksparse.core import UnavailableError, cuda_kernels, force_cuda_kernel

from ..arrangements import arrange
from .case import Case
from .ceilings import Ceilings
from .contenders import Ours, Theirs, Work
from .results import Entry, Outcome, Trial, kernel_of
from .work import RESULTS, least_bytes


def hold(case: Case, ceilings: Ceilings, deadline: float) -> list[Outcome]:
    """Ours and the peers that are one convolution always run. The others start only before the deadline."""
    layer, ours, outcomes = case.layer, Ours(case), []
    for pass_name, results in RESULTS.items():
        outcome = Outcome(layer.name, case.dtype, pass_name, _measure(case, partial(ours.work, results)))
        outcome.choices = [ours.choice_for(result) for result in results]
        outcome.trials = [trial for result in results for trial in ours.trials.pop(result, [])]
        outcome.is_narrow = bool(max(layer.channel_map.input_counts.max(), layer.channel_map.output_counts.max()) <= 8)
        if seconds := outcome.ours.seconds:
            moved = sum(least_bytes(layer, case.batch, result) for result in results)
            outcome.bandwidth_share = moved / seconds / ceilings.bytes_per_second
            outcome.matrix_share = layer.flops * case.batch * len(results) / seconds / ceilings.flops_per_second
        outcomes.append(outcome)

    for name, arrangement in arrange(case.problem).items():
        build = cache(partial(Theirs, case, arrangement))
        for outcome in outcomes:
            if len(arrangement.parts) > 1 and time.monotonic() > deadline:
                outcome.peers[name] = Entry(skipped="out of time")
            else:
                outcome.peers[name] = _measure(case, partial(_peer_work, build, outcome.pass_name))
    return outcomes


def try_every_kernel(case: Case) -> list[Trial]:
    ours = Ours(case)
    trials = [
        Trial(case.layer.name, case.dtype, result, kernel_of(ours.choice_for(result))) for result in RESULTS["step"]
    ]
    try:
        for kernel in cuda_kernels():
            force_cuda_kernel(kernel)
            ours = Ours(case)
            for trial in trials:
                try:
                    ours.choice_for(trial.result)
                except UnavailableError as reason:
                    trial.kernels[kernel] = Entry(skipped=str(reason))
                else:
                    trial.kernels[kernel] = _measure(case, partial(ours.work, [trial.result]))
    finally:
        force_cuda_kernel(None)
    return trials


def _peer_work(build: Callable[[], Theirs], pass_name: str) -> Work:
    return build().work(pass_name)


def _measure(case: Case, prepare: Callable[[], Work]) -> Entry:
    """What is checked is a replay into poisoned results, so a graph that missed some of the work cannot pass."""
    try:
        work = prepare()
        work.run()  # autotunes, and uploads tables
        replay, results = case.device.capture(work.run)
        for tensor in results[-1]:
            tensor.detach().fill_(float("nan"))
        replay()
        error = case.check(work.read(results[-1]))
        return Entry(case.device.seconds(replay) / len(case.sets), error)
    except Exception as failure:  # one contender must not end the run
        return Entry(failure=f"{type(failure).__name__}: {failure}")
