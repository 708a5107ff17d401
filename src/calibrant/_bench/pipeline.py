"""The steps of `calibrant bench`, in order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import polars as pl

from calibrant import __version__
from calibrant._bench import experiments
from calibrant._bench.building import build_corpus, estimate_true_probs
from calibrant._bench.corpus import (
    TASK_TYPES,
    BenchmarkTask,
    ResultCache,
    compute_cache_key,
    list_tasks,
    write_hdf5_groups,
)
from calibrant._bench.outputs import format_markdown, write_csv, write_outputs, write_tables
from calibrant._bench.simulations import Simulation, simulate_dataset
from calibrant._utils import limits
from calibrant._utils.arrays import Array
from calibrant._utils.limits import import_optional

PAPER_STEPS = ("experiment1", "truth", "experiment2", "outputs")
BENCHMARK_STEPS = (*PAPER_STEPS, "honesty", "speed")


@dataclass(eq=False)
class BenchmarkPipeline:
    """The state of one run. The fields are the command's options, and `progress_bar(title)` yields a callback."""

    corpus_directory: Path | None
    output_directory: Path
    tables_path: Path | None
    task_types: Sequence[str]
    methods: Sequence[str]
    min_cal_rows: int
    learner: str
    seed: int
    progress_bar: Callable[[str], AbstractContextManager[Callable[[float], None]]]

    def run(self, steps: Sequence[str]) -> None:
        """Run `steps`, by default the paper's, in the order of `BENCHMARK_STEPS`."""
        steps = [limits.check_choice(step, "--step", BENCHMARK_STEPS) for step in steps or PAPER_STEPS]
        method_names = dict.fromkeys(name for methods in experiments.EXPERIMENT_METHODS.values() for name in methods)
        for name in self.methods:
            limits.check_choice(name, "--method", method_names)
        for task_type in self.task_types:
            limits.check_choice(task_type, "--modality", TASK_TYPES)
        if {"experiment1", "experiment2"} & set(steps) and (not self.methods or "WS-CatBoost" in self.methods):
            import_optional("catboost", "bench")  # fail before the run, not an hour into it
        self.cache = ResultCache(self.output_directory / "unfinished")
        if self.tables_path is not None:
            self.corpus_directory = self.corpus_directory or self.output_directory / "corpus"
            with self.progress_bar("Training classifiers") as progress:
                build_corpus(self.tables_path, self.corpus_directory, self.seed, self.cache, progress)
        if "truth" in steps and self.learner == "tabicl" and any(map(self._list_tasks_without_true_probs, self.tasks)):
            import_optional("tabicl", "tabicl")
        runners: dict[str, Callable[[], None]] = {
            "experiment1": partial(self._run_experiment, "experiment1"),
            "truth": self._estimate_true_probs,
            "experiment2": partial(self._run_experiment, "experiment2"),
            "outputs": lambda: print(write_outputs(self.output_directory), end=""),
            "honesty": self._measure_coverage,
            "speed": self._measure_speed,
        }
        for step, run_step in runners.items():
            if step in steps:
                run_step()
        self.cache.close()
        print(f"Results are in {self.output_directory}.")

    @cached_property
    def tasks(self) -> dict[str, list[BenchmarkTask]]:
        """The selected classifiers, by task type. Task types without any are omitted."""
        if self.corpus_directory is None or not self.corpus_directory.is_dir():
            raise ValueError("Name a directory of HDF5 files in CalArena's layout, or pass --tables to build one.")
        tasks = {
            task_type: list_tasks(self.corpus_directory, task_type, self.min_cal_rows)
            for task_type in self.task_types or TASK_TYPES
        }
        if not any(tasks.values()):
            raise ValueError(
                f"No classifier in {self.corpus_directory} (*-binary.h5, "
                f"*-multiclass.h5) has {self.min_cal_rows:,} calibration rows. "
                "Lower --min-cal-rows."
            )
        tasks = {task_type: selected for task_type, selected in tasks.items() if selected}
        for task_type, selected in tasks.items():
            frame = pl.DataFrame([asdict(task) | {"file": task.file.name} for task in selected])
            write_csv(self.output_directory / f"experiments_{task_type}.csv", frame)
        return tasks

    def _iter_with_progress[T](self, description: str, items: Sequence[T]) -> Iterator[T]:
        with self.progress_bar(description) as progress:
            for n_done, item in enumerate(items, 1):
                yield item
                progress(n_done / len(items))

    def _compute_cached_row(
        self, compute: Callable[[], dict[str, float]], *inputs: Array | str | int
    ) -> dict[str, float]:
        """Return the result of `compute`, which must depend only on `inputs`, the seed and the version."""
        stored = self.cache.load_or_compute(compute_cache_key(__version__, self.seed, *inputs), compute)
        return {name: value.tolist() for name, value in stored.items()}

    def _get_true_probs_path(self, task: BenchmarkTask) -> Path:
        name = compute_cache_key(self.seed, *task.load_split("cal"), task.load_split("test")[0])
        return self.output_directory / "truth" / f"{self.learner}-{name}.h5"

    def _load_true_probs(self, task_type: str, task: BenchmarkTask) -> Array | None:
        """Return the corpus's true probabilities for `task`, or else those learned by the truth step, or None."""
        stored_probs = task.load_true_probs(task.file.with_name(f"ground-truth-{task_type}.h5"))
        return task.load_true_probs(self._get_true_probs_path(task)) if stored_probs is None else stored_probs

    def _list_tasks_without_true_probs(self, task_type: str) -> list[BenchmarkTask]:
        return [task for task in self.tasks[task_type] if self._load_true_probs(task_type, task) is None]

    def _estimate_true_probs(self) -> None:
        for task_type, tasks in self.tasks.items():
            missing = self._list_tasks_without_true_probs(task_type)
            for task in self._iter_with_progress(f"Ground truth, {task_type}", missing):
                true_probs = estimate_true_probs(
                    self.learner, *task.load_split("cal"), task.load_split("test")[0], self.seed
                )
                (self.output_directory / "truth").mkdir(exist_ok=True)
                write_hdf5_groups(self._get_true_probs_path(task), {task.name: {"probas_true": true_probs}})
            if missing:
                groups = {
                    task.name: {"probas_true": np.asarray(self._load_true_probs(task_type, task))} for task in tasks
                }
                write_hdf5_groups(self.output_directory / "truth" / f"ground-truth-{task_type}.h5", groups)

    def _run_experiment(self, experiment: str) -> None:
        has_real_labels = experiment == "experiment1"
        evaluate = experiments.evaluate_on_real_labels if has_real_labels else experiments.evaluate_on_simulated_labels
        for task_type, tasks in self.tasks.items():
            if not has_real_labels and (missing := self._list_tasks_without_true_probs(task_type)):
                raise ValueError(
                    f"{missing[0].name} has no ground truth yet. Run --step truth first, "
                    "with the same --truth and --seed."
                )
            for name, estimator in experiments.EXPERIMENT_METHODS[experiment].items():
                if not getattr(estimator, task_type) or (self.methods and name not in self.methods):
                    continue
                rows = []
                for task in self._iter_with_progress(f"Experiment {experiment[-1]}, {task_type}: {name}", tasks):
                    probs, y = task.load_split("test")
                    target = y if has_real_labels else np.asarray(self._load_true_probs(task_type, task))
                    compute = partial(evaluate, estimator, probs, target, self.seed)
                    row = self._compute_cached_row(compute, experiment, name, probs, target)
                    rows.append({"dataset": task.dataset, "model": task.model} | row)
                write_csv(self.output_directory / experiment / task_type / f"{name}.csv", pl.DataFrame(rows))

    def _measure_coverage(self) -> None:
        rows = []
        cases = [
            case
            for case in experiments.iter_coverage_cases()
            if TASK_TYPES[case[2] > 2] in (self.task_types or TASK_TYPES)
        ]
        for family, n, k, n_repeats in self._iter_with_progress("Simulations", cases):
            for repeat in range(n_repeats):
                data = simulate_dataset(family, n, k, self.seed * 1000 + repeat)
                row = self._compute_cached_row(
                    partial(experiments.evaluate_simulation, data, self.seed), "honesty", family, n, k, repeat
                )
                rows.append({"modality": TASK_TYPES[k > 2], "family": family, "n": n, "k": k} | row)
        for task_type, tasks in self.tasks.items() if self.corpus_directory else ():
            for task in self._iter_with_progress(f"Intervals on the corpus, {task_type}", tasks):
                probs, true_probs = task.load_split("test")[0], self._load_true_probs(task_type, task)
                if true_probs is None:
                    continue
                for draw in range(experiments.N_LABEL_DRAWS):
                    data = Simulation(probs, true_probs, experiments.draw_corpus_labels(true_probs, self.seed, draw))
                    row = self._compute_cached_row(
                        partial(experiments.evaluate_simulation, data, self.seed),
                        "honesty",
                        probs,
                        data.true_probs,
                        draw,
                    )
                    rows.append(
                        {"modality": task_type, "family": "corpus", "n": task.test_size, "k": task.n_classes} | row
                    )
        write_csv(self.output_directory / "honesty.csv", pl.DataFrame(rows))
        self._report_table("honesty", experiments.summarize_coverage(pl.DataFrame(rows)))

    def _measure_speed(self) -> None:
        shapes = [(n, k) for n, k in experiments.SPEED_SHAPES if TASK_TYPES[k > 2] in (self.task_types or TASK_TYPES)]
        rows = [
            {"rows": n, "classes": k}
            | self._compute_cached_row(partial(experiments.compare_runtimes, n, k, self.seed), "speed", n, k)
            for n, k in self._iter_with_progress("Timing", shapes)
        ]
        self._report_table("speed", pl.DataFrame(rows))

    def _report_table(self, name: str, frame: pl.DataFrame) -> None:
        write_tables(self.output_directory, name, frame)
        print(format_markdown(frame), end="")
