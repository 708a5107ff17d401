"""Stored predictions in CalArena's HDF5 layout (one group per `{dataset}/{model}`), and a cache of results."""

import hashlib
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calibrant._utils.arrays import Array
from calibrant._utils.atomic import replace_atomically
from calibrant._utils.limits import import_optional

TASK_TYPES = ("binary", "multiclass")


def _normalize_stored_probs(stored: Array) -> Array:
    """Return float64 probabilities whose rows sum to 1, or the positive class's column for two classes."""
    probs = np.asarray(stored, float)
    probs = probs[:, 0] if probs.shape[1:] == (1,) else probs
    if probs.ndim == 2:
        probs = probs / probs.sum(axis=1, keepdims=True)
    return probs[:, 1] if probs.shape[1:] == (2,) else probs


@dataclass(frozen=True)
class BenchmarkTask:
    """The stored predictions of one classifier on one data set. The fields become columns of a CSV file."""

    file: Path
    dataset: str
    model: str
    cal_size: int
    test_size: int
    n_classes: int

    @property
    def name(self) -> str:
        return f"{self.dataset}/{self.model}"

    def load_split(self, split: str) -> tuple[Array, Array]:
        """Return the probabilities and the real labels of `split`, which is "cal" or "test"."""
        with import_optional("h5py", "bench").File(self.file) as file:
            group = file[self.name]
            return _normalize_stored_probs(group[f"probas_{split}"]), np.asarray(group[f"labels_{split}"]).ravel()

    def load_true_probs(self, file: Path) -> Array | None:
        """Return the true probabilities of the test split, or None if `file` does not contain them."""
        if not file.exists():
            return None
        with import_optional("h5py", "bench").File(file) as stored:
            return _normalize_stored_probs(stored[self.name]["probas_true"]) if self.name in stored else None


def compute_cache_key(*inputs: Array | str | int) -> str:
    """Return a hash of `inputs` that is usable as a file name."""
    return hashlib.sha256(b"".join(np.asarray(value).tobytes() for value in inputs)).hexdigest()[:16]


def list_tasks(directory: Path, task_type: str, min_cal_rows: int) -> list[BenchmarkTask]:
    """Return the classifiers of `task_type` in `directory` that have at least `min_cal_rows` calibration rows."""
    files = [file for file in sorted(directory.glob(f"*-{task_type}.h5")) if not file.name.startswith("ground-truth")]
    tasks = []
    for path in files:
        with import_optional("h5py", "bench").File(path) as file:
            try:
                for dataset, models in file.items():
                    for model, group in models.items():
                        n_test, n_columns = (*group["probas_test"].shape, 2)[:2]
                        n_cal = len(group["labels_cal"])
                        tasks.append(BenchmarkTask(path, dataset, model, n_cal, n_test, max(2, n_columns)))
            except (KeyError, AttributeError, ValueError) as error:
                message = f"{path} is not in CalArena's layout of {{dataset}}/{{model}} groups: {error}"
                raise ValueError(message) from None
    if len({task.name for task in tasks}) < len(tasks):
        raise ValueError(
            f"The {task_type} files in {directory} contain a dataset and model twice. Use separate directories."
        )
    return [task for task in tasks if task.cal_size >= min_cal_rows]


def write_hdf5_groups(path: Path, groups: Mapping[str, Mapping[str, Array]]) -> None:
    with replace_atomically(path) as temporary_path, import_optional("h5py", "bench").File(temporary_path, "w") as file:
        for name, arrays in groups.items():
            for field, array in arrays.items():
                file[f"{name}/{field}"] = array


class ResultCache:
    """One file per completed computation, so that an interrupted run can resume."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.used_paths: list[Path] = []

    def load_or_compute(self, key: str, compute: Callable[[], Mapping[str, Array | float]]) -> dict[str, Array]:
        """Return the cached result for `key`, calling `compute` and storing its result if there is none."""
        path = self.directory / f"{key}.npz"
        self.used_paths.append(path)
        if not path.exists():
            result = compute()
            self.directory.mkdir(parents=True, exist_ok=True)
            with replace_atomically(path) as temporary_path:
                np.savez(temporary_path, **result)  # type: ignore[arg-type]
        with np.load(path) as stored:
            return dict(stored)

    def close(self) -> None:
        """Delete the entries that this run used, so that the next run recomputes them. Other runs' entries remain."""
        for path in self.used_paths:
            path.unlink(missing_ok=True)
        if self.directory.exists() and not any(self.directory.glob("[!.]*")):
            shutil.rmtree(self.directory)
