"""Benchmark definitions and interleaved timing.

A suite is a module whose `generate_cases()` yields one `Case` per row. This module imports neither torch nor feedline.
"""

import contextlib
import dataclasses
import functools
import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]
CHARTED_SUITES = ["stores", "builds", "images", "loaders", "threads", "trees", "orders", "packing", "ranks"]
SUITES = [
    *CHARTED_SUITES,
    "views",
    "device_host",
    "planning",
    "scale",
    "build_scale",
    "file_count",
    "remote",
    "remote_order",
    "remote_scale",
    "trainer_loader",
    "frameworks",
    "sweep",
    "gpu",
]

FEEDLINE = "feedline"
ROUND_COUNT = 7
MIN_ROUND_COUNT = 3
# Within a round, a call is repeated for about this long.
ROUND_SECONDS = 0.1
# After MIN_ROUND_COUNT rounds, a contender is skipped once its estimated total time exceeds this budget.
CONTENDER_BUDGET_SECONDS = 6


@dataclasses.dataclass
class SelfTimedContender:
    """A contender that runs its own timer. `time_round()` runs one round and returns the seconds per call."""

    time_round: Callable[[], float]


@dataclasses.dataclass
class Benchmark:
    """The contenders of one row, set up and checked for equal results.

    `contenders` maps a name to a function without parameters or a `SelfTimedContender`. The name "torch (2 workers)"
    denotes one configuration of the library "torch". `target_ratios` maps a peer library to the minimum expected
    speedup over it. One call processes `item_count` items of `unit`; with None, the row reports latency.
    """

    contenders: dict[str, Callable[[], object] | SelfTimedContender]
    target_ratios: dict[str, float] = dataclasses.field(default_factory=dict)
    item_count: float | None = None
    unit: str = "samples"
    # Lower it where one call of a peer takes many seconds.
    min_round_count: int = MIN_ROUND_COUNT


@dataclasses.dataclass
class CaseContext:
    """The environment of one case. `directory` is deleted and `exit_stack` is closed when the case ends.

    If `include_peers` is false, the case must return only contenders that run feedline.
    """

    directory: Path
    include_peers: bool
    exit_stack: contextlib.ExitStack

    def select_contenders(self, contenders):
        """Return `contenders`, restricted to feedline's unless `include_peers` is true."""
        return {name: value for name, value in contenders.items() if self.include_peers or is_feedline(name)}


class Case:
    """A row's title and its deferred setup: `prepare_fn(context, *args)` returns a `Benchmark`."""

    def __init__(self, title, prepare_fn, *args):
        self.title, self.prepare_fn, self.args = title, prepare_fn, args

    @contextlib.contextmanager
    def open_benchmark(self, include_peers=True):
        with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as exit_stack:
            benchmark = self.prepare_fn(CaseContext(Path(directory), include_peers, exit_stack), *self.args)
            try:
                yield benchmark
            finally:
                # Finalize the loaders now, so that their workers and buffers do not affect the next case.
                benchmark.contenders.clear()
                gc.collect()


@dataclasses.dataclass
class Result:
    """The median seconds per call of each contender of a `Benchmark`, whose other fields it repeats."""

    title: str
    seconds: dict[str, float]
    target_ratios: dict[str, float]
    item_count: float | None
    unit: str

    def get_fastest_contender(self, library):
        return min((name for name in self.seconds if get_library_name(name) == library), key=self.seconds.get)

    def get_best_seconds(self, library):
        return self.seconds[self.get_fastest_contender(library)]

    def compute_speedup(self, peer):
        return self.get_best_seconds(peer) / self.get_best_seconds(FEEDLINE)

    def list_peers(self):
        return [library for library in dict.fromkeys(map(get_library_name, self.seconds)) if library != FEEDLINE]


def get_library_name(contender_name):
    return contender_name.partition(" (")[0]


def is_feedline(contender_name):
    return get_library_name(contender_name) == FEEDLINE


def time_call(function, repeat_count=1):
    """Return the mean seconds per call over `repeat_count` calls of `function`."""
    start_time = time.perf_counter()
    for _ in range(repeat_count):
        function()
    return (time.perf_counter() - start_time) / repeat_count


def time_round(contender, repeat_count=1):
    """Return the seconds per call in one round. A `SelfTimedContender` ignores `repeat_count`."""
    gc.collect(1)
    return contender.time_round() if isinstance(contender, SelfTimedContender) else time_call(contender, repeat_count)


def time_interleaved(contenders, min_round_count=MIN_ROUND_COUNT):
    """Return each contender's median seconds per call, over interleaved rounds that follow one warm-up call."""
    warmup_seconds = {name: time_round(contender) for name, contender in contenders.items()}
    timings = {name: [] for name in contenders}
    for round_index in range(ROUND_COUNT):
        for name, contender in contenders.items():
            if round_index < min_round_count or warmup_seconds[name] * round_index < CONTENDER_BUDGET_SECONDS:
                call_seconds = min(timings[name], default=warmup_seconds[name])
                timings[name].append(time_round(contender, max(int(ROUND_SECONDS / call_seconds), 1)))
    return {name: statistics.median(seconds) for name, seconds in timings.items()}


def run_case(case):
    with case.open_benchmark() as benchmark:
        seconds = time_interleaved(benchmark.contenders, benchmark.min_round_count)
        return Result(case.title, seconds, benchmark.target_ratios, benchmark.item_count, benchmark.unit)


def bind_contenders(function, arguments):
    """Return one contender per entry of `arguments`, which calls `function` with that entry's value."""
    return {name: functools.partial(function, argument) for name, argument in arguments.items()}
