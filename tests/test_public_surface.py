"""Checks that apply to every public name."""

import dataclasses
import doctest
import inspect
import subprocess
import sys

import numpy as np
import pytest
from samples import PUBLIC_FUNCTIONS, make_binary, make_multiclass

import calibrant as cb

PUBLIC = {name: getattr(cb, name) for name in cb.__all__}
CALLABLE_NAMES = [
    name
    for name, value in PUBLIC.items()
    if inspect.isfunction(value) or (hasattr(value, "save") and name not in ("BaseCalibrator", "Report"))
]


def test_every_function_of_outcomes_has_the_shared_options():
    takes_y = {
        name
        for name, value in PUBLIC.items()
        if inspect.isfunction(value) and "y" in inspect.signature(value).parameters
    }
    assert takes_y == set(PUBLIC_FUNCTIONS) - {"estimator"}
    for function in (*(PUBLIC[name] for name in takes_y), cb.estimators["TS-CV"]):
        parameters = inspect.signature(function).parameters
        assert {parameters[name].kind for name in [*cb.RowOptions.__annotations__, "notion"]} == {
            inspect.Parameter.KEYWORD_ONLY
        }


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if callable(value)])
def test_signature_evaluates_without_type_checking_imports(name):
    members = inspect.getmembers(PUBLIC[name], inspect.isfunction) if inspect.isclass(PUBLIC[name]) else []
    functions = [member for _, member in members] or [PUBLIC[name]]
    for function in filter(inspect.isfunction, functions):
        if function.__name__ == "__init__" or not function.__name__.startswith("_"):
            assert inspect.signature(function).return_annotation is not inspect.Signature.empty or (
                not function.__module__.startswith("calibrant")
            )


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_function_applies_shared_options_and_rejects_unknown_ones(name):
    probs, y, _ = make_binary(400)
    function, clusters = PUBLIC_FUNCTIONS[name], np.arange(400) // 2
    named = function(probs, np.array(["no", "yes"])[y], classes=["no", "yes"], clusters=clusters.astype(str))
    assert repr(named).replace("classes=['no', 'yes']", "") == repr(function(probs, y, clusters=clusters))
    with pytest.raises(ValueError, match="Lengths differ: clusters"):
        function(probs, y, clusters=[1, 2])
    with pytest.raises(TypeError, match="unexpected keyword argument 'clustres'"):
        function(probs, y, clustres=clusters)


@pytest.mark.parametrize("name", CALLABLE_NAMES)
def test_public_callable_has_a_doctest(name):
    """The examples run with the rest of the tests."""
    assert any(
        f"cb.{name}(" in example.source for example in doctest.DocTestParser().get_examples(PUBLIC[name].__doc__)
    )


def test_every_type_inside_a_result_is_public():
    def iter_dataclass_types(value):
        if dataclasses.is_dataclass(value):
            yield type(value)
            value = vars(value)
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                yield from iter_dataclass_types(item)

    results = [function(*make_binary(300)[:2]) for function in PUBLIC_FUNCTIONS.values()]
    probs, y, truth = make_multiclass(300)
    results.append(cb.report({"a": probs, "b": truth}, y, by=np.arange(300) % 2, time=np.arange(300)))
    assert {cls for cls in iter_dataclass_types(results) if PUBLIC.get(cls.__name__) is not cls} == set()


TYPED_USE = """
from typing import assert_type
import numpy as np, polars as pl, calibrant as cb
p, y, table = np.array([0.2, 0.9]), [0, 1], pl.DataFrame()
assert_type(cb.calibration_error(p, y, clusters=range(2), notion="top-label"), cb.CalibrationError)
assert_type(cb.calibration_error(p, y, metric=["l1", "kl"]), dict[str, cb.CalibrationError])
assert_type(cb.estimate_ce(p, y, "l2", cb.PlattScaling()), float)
assert_type(cb.estimators["TS-CV"](p, y, ["l1"]), dict[str, float])
assert_type(cb.ece(table["p"], y, n_jobs=1), float)
assert_type(cb.reliability(p, y), cb.Reliability)
assert_type(cb.reliability({"a": p}, y), cb.Reliabilities)
assert_type(cb.clinical_panel(p, y).slope, cb.Estimate)
assert_type(cb.report({"a": p, "b": p}, y), cb.Report)
assert_type(cb.compare({"a": p, "b": p}, y), cb.Comparison)
assert_type(cb.PlattScaling().fit(p, y).to_sql("p"), str)
assert_type(cb.accumulate(table, "p", "y").calibration_error(), cb.CalibrationError)
assert_type(cb.apply_calibrator(cb.Calibrator(), table, "p"), pl.DataFrame)
assert_type(cb.load("saved.json", kind=cb.Calibrator), cb.Calibrator)
cb.calibration_error(p, y, notoin="x")  # wrong
cb.calibration_error(p, y, notion="toplabel")  # wrong
cb.ece(p, y, sample_weights=y)  # wrong
cb.estimate_ce(p, y, folds=3)  # wrong
cb.reliability(p, y, metod="binned")  # wrong
cb.accumulate(table, "p", "y", cluster="c")  # wrong
cb.PriorShift().fit(p, clases=y)  # wrong
cb.decompose(p, y).miscalibraton  # wrong
"""


def test_mypy_knows_the_results_and_rejects_typos(tmp_path):
    pytest.importorskip("mypy")
    (script := tmp_path / "use.py").write_text(TYPED_USE)
    output = subprocess.run([sys.executable, "-m", "mypy", script], capture_output=True, text=True).stdout
    rejected = {int(line.split(":")[1]) for line in output.splitlines() if "use.py" in line and ": error:" in line}
    assert rejected == {number for number, line in enumerate(TYPED_USE.splitlines(), 1) if "# wrong" in line}, output
