"""Runs pytest for a step, and reads what it ran and skipped."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from xml.etree import ElementTree

from .step import PYTHON, Check, FailedError, is_installed

# Each process holds a context on the GPU.
_MOST_PROCESSES = 8


def in_parallel() -> list[str]:
    processes = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    return ["-n", str(processes)] if is_installed("xdist") else []


def run_tests(
    check: Check,
    *arguments: str,
    under: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
    may_skip: bool = True,
) -> str:
    """Fails unless some test passed. Plugins that happen to be installed are left out: some take seconds to load."""
    record = check.build / f"{check.log.stem}.xml"
    record.unlink(missing_ok=True)
    plugins = ["-p", "no:cacheprovider", *(["-p", "xdist.plugin"] if "-n" in arguments else [])]
    options = [
        "-q",
        "--tb=short",
        "-ojunit_family=xunit1",
        f"--junitxml={record}",
        f"--core-library={check.core_library}",
        *plugins,
    ]
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "2", **(environment or {})}
    finished = check.run(
        *under, PYTHON, "-m", "pytest", *options, *arguments, *check.arguments["pytest"], environment=variables
    )
    cases = list(ElementTree.parse(record).iter("testcase")) if record.exists() else []
    check.notes.faults += [fault for case in cases for fault in _faults_of(case)]
    if finished.status:
        raise finished.failure(os.path.basename(under[0]) if under else "pytest")
    reasons = Counter(skip.get("message", "") for case in cases for skip in case.iter("skipped"))
    check.notes.left_out += [f"{count} tests: {reason}" for reason, count in reasons.items()]
    passed = len(cases) - reasons.total()
    if not passed or (reasons and not may_skip):
        raise FailedError(f"{reasons.total()} of {len(cases)} tests were skipped, though they should run here")
    return f"{passed} tests passed"


def _faults_of(case: ElementTree.Element) -> list[dict[str, str]]:
    """tests/conftest.py notes what ran last in a test that fails."""
    candidate = {own.get("name"): own.get("value", "") for own in case.iter("property")}.get("candidate", "")
    name, problems = f"{case.get('classname')}.{case.get('name')}", [*case.iter("failure"), *case.iter("error")]
    return [{"layer": name, "candidate": candidate, "fault": own.get("message", "")[:1000]} for own in problems]
