"""Timing for all benchmarks. It imports nothing heavy, so it does not inflate a child process's memory."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence


def time_call[T](function: Callable[[], T]) -> tuple[T, float]:
    """Call `function` and return its result and the elapsed seconds."""
    start = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start


def measure_median_time(function: Callable[[], object], budget_seconds: float = 1.0) -> float:
    """Return the median seconds of as many calls as fit in `budget_seconds`, and at least one."""
    times: list[float] = []
    while budget_seconds > 0:
        times.append(time_call(function)[1])
        budget_seconds -= times[-1]
    return statistics.median(times)


def measure_process(command: Sequence[str], working_directory: str) -> tuple[str, float, float]:
    """Run `command` and return its standard output, elapsed seconds and peak memory in megabytes (Linux only)."""

    def run_process() -> tuple[str, float]:
        with subprocess.Popen(command, cwd=working_directory, stdout=subprocess.PIPE, text=True) as process:
            output = process.stdout.read() if process.stdout else ""
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        return output, usage.ru_maxrss / 1024

    (output, megabytes), seconds = time_call(run_process)
    return output, seconds, megabytes
