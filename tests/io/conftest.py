import shlex

import numpy as np
import polars as pl
import pytest


@pytest.fixture(autouse=True)
def use_temp_working_directory(tmp_path, monkeypatch):
    """Allow relative paths, which also keep the test's name out of the error messages that it checks."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write_csv():
    """Return a function that writes its keyword arguments as the columns of a CSV file, and returns the path."""

    def write_columns(path="t.csv", **columns):
        pl.DataFrame({name: np.asarray(values).tolist() for name, values in columns.items()}).write_csv(path)
        return path

    return write_columns


@pytest.fixture
def report_brier(run):
    """Return a function that runs `calibrant report` and returns the Brier score as a `pytest.approx`."""
    return lambda *arguments: pytest.approx(run("report", *arguments, "--json").json["metrics"]["brier"], abs=1e-6)


@pytest.fixture
def list_suggestions(run):
    """Return a function that runs a command on ambiguous input, and returns the arguments of each suggested command."""

    def list_commands(*arguments, expected_text="  calibrant"):
        result = run(*arguments)
        result.assert_usage_error(expected_text)
        lines = [line for line in result.err.splitlines() if line.startswith("  calibrant")]
        return [shlex.split(line, comments=True)[1:] for line in lines]

    return list_commands


@pytest.fixture
def run_suggestions(run, list_suggestions):
    """Return a function that runs each suggested command, and returns the results keyed by the added arguments."""

    def run_commands(*arguments):
        results = {}
        for command in list_suggestions(*arguments):
            result = run(*command)
            assert result.status == 0, result.err
            results[" ".join(word for word in command if word not in map(str, arguments))] = result
        return results

    return run_commands


@pytest.fixture
def list_suggested_briers(run, list_suggestions):
    """Return a function that lists the Brier score of each suggested `report` command, as a `pytest.approx`."""

    def list_briers(*arguments):
        commands = list_suggestions("report", *arguments, "--json", expected_text="Run the one that fits")
        return [pytest.approx(run(*command).json["metrics"]["brier"], abs=1e-6) for command in commands]

    return list_briers
