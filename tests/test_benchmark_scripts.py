"""The scripts in benchmarks/ use private names, which a refactoring could otherwise break unnoticed."""

import importlib
from pathlib import Path

import pytest

BENCHMARK_DIRECTORY = Path(__file__).parent.parent / "benchmarks"


@pytest.fixture
def import_script(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
    return importlib.import_module


def test_every_hyperparameter_belongs_to_a_study(import_script):
    tune = import_script("tune")
    expected = {(group, name) for group in tune.list_groups() for name in vars(group) if name.isupper()}
    assert {pair for study in tune.STUDIES for pair in tune.iter_hyperparameters(study)} == expected


def test_every_ablation_patches_an_existing_name(import_script):
    ablate = import_script("ablate")
    assert set(ablate.ABLATIONS) <= {*ablate.STUDIES, *ablate.EXTRA_STUDIES}
    for ablations in ablate.ABLATIONS.values():
        for ablation in ablations.values():
            with ablation:  # raises AttributeError if its target is missing
                pass
