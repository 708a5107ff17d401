"""The commands and their options. Each imports its implementation only when it runs, which keeps `--help` fast.

The functions are named after their commands, and their docstrings are the help texts.
"""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option, Typer

from calibrant import __version__
from calibrant._calibration import CALIBRATOR_METHODS
from calibrant._cli.flags import COLUMNS, InputFlags, ScoreFlags, expand_flags

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

# `Option` with a preset name or metavar.
Column = partial(Option, metavar="COL")
Date = partial(Option, metavar="DATE")
File = partial(Option, metavar="FILE")
Output = partial(Option, "-o", "--output")
Names = list[str] | None

_FILES_HELP = "CSV, TSV, Excel, Parquet, Feather, JSON or NumPy files; a directory; a glob; or - for standard input."
_METHOD_HELP = f"One of {', '.join(name for name in CALIBRATOR_METHODS if name != 'online')}."
_STEP_HELP = "The steps to run: experiment1, truth, experiment2, outputs (these four by default), honesty, speed."

FilesArgument = Annotated[list[str], Argument(metavar="FILE...", help=_FILES_HELP)]
NewFilesArgument = Annotated[Names, Argument(metavar="FILE...", help="Files with new rows, if there are any.")]
CalibratorArgument = Annotated[Path, Argument(metavar="CALIBRATOR", help="A file written by `calibrant fit`.")]
OutputOption = Annotated[Path, Output(help="The file to write.")]
JsonOption = Annotated[bool, Option("--json", help="Print only JSON.")]
LevelOption = Annotated[float, Option(help="The confidence level of intervals and tests.")]
SeedOption = Annotated[int, Option(help="The random seed. The same input and seed give the same output.")]
TimeOption = Annotated[str | None, Column(help="The date or number at which each prediction was made.")]
FeaturesOption = Annotated[Names, Column(help="Feature columns, separated by commas, or 'all' for every other column.")]
NotionOption = Annotated[
    Literal["full", "top-label", "class-wise", "multi-label"], Option(help="The kind of multiclass calibration.")
]
FitNotionOption = Annotated[Literal["full", "multi-label"], Option(help="Use multi-label for independent labels.")]
Dialect = Literal["standard", "sqlite", "duckdb", "postgresql", "mysql", "spark"]


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"calibrant {__version__}")
        raise Exit


VersionOption = Annotated[bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")]


@app.callback()
def calibrant(version: VersionOption = False) -> None:
    """Measure, correct and monitor the calibration of a classifier's probabilities."""


@app.command()
def demo(output: OutputOption = Path("calibrant-demo.html")) -> None:
    """Train a small model, measure and correct its miscalibration, and write a report."""
    from calibrant._cli.demo import run_demo

    run_demo(output)


@app.command()
@expand_flags
def report(
    files: FilesArgument,
    flags: InputFlags,
    by: Annotated[Names, Column(help="Compare these groups. Several columns are combined.")] = None,
    time: Annotated[str | None, Column(help="Show the error over these dates or numbers.")] = None,
    features: FeaturesOption = None,
    output: Annotated[Path | None, Output(help="Also write an .html or .json file.")] = None,
    notion: NotionOption = "full",
    full: Annotated[bool, Option("--full", help="Print every metric and table.")] = False,
    json: JsonOption = False,
    confidence_level: LevelOption = 0.95,
    seed: SeedOption = 0,
) -> None:
    """Report the calibration error, where it occurs, and whether recalibration would help."""
    from calibrant._cli.report import run_report

    run_report(files, flags, by, time, features, notion, output, full, json, confidence_level, seed)


@app.command()
@expand_flags
def table(
    files: FilesArgument,
    flags: InputFlags,
    by: Annotated[Names, Column(help="Add a row for each of these groups.")] = None,
    baseline: Annotated[str | None, Column(help="The --prob column that is the reference for skill scores.")] = None,
    output: Annotated[Path | None, Output(help="Also write a .md, .tex or .csv file.")] = None,
    notion: NotionOption = "full",
    confidence_level: LevelOption = 0.95,
    seed: SeedOption = 0,
) -> None:
    """Print a validation table of one or more models: O/E ratio, slope, AUROC, Brier score and more."""
    from calibrant._cli.report import run_table

    run_table(files, flags, by, baseline, notion, output, confidence_level, seed)


@app.command()
@expand_flags
def check(
    files: FilesArgument,
    flags: InputFlags,
    max_error: Annotated[float | None, Option(help="The limit on the mean error; 0.02 is 2 percentage points.")] = None,
    max_ratio: Annotated[float | None, Option(help="The limit on the error as a factor, such as 1.25.")] = None,
    by: Annotated[Names, Column(help="Also apply the limits to each of these groups.")] = None,
    notion: NotionOption = "full",
    json: JsonOption = False,
    confidence_level: LevelOption = 0.95,
    seed: SeedOption = 0,
) -> None:
    """Test the calibration error against a limit. Exits with 0 if within it, 1 if above it, and 3 if undecided."""
    from calibrant._cli.report import run_check

    raise Exit(run_check(files, flags, max_error, max_ratio, by, notion, json, confidence_level, seed))


@app.command()
@expand_flags
def fit(
    files: FilesArgument,
    flags: InputFlags,
    output: OutputOption,
    method: Annotated[str, Option(help=_METHOD_HELP)] = "calibrant",
    notion: FitNotionOption = "full",
    by: Annotated[Names, Column(help="With --duration, groups whose censoring distributions differ.")] = None,
    features: FeaturesOption = None,
    seed: SeedOption = 0,
) -> None:
    """Fit and save a calibrator, and print its out-of-fold improvement."""
    from calibrant._cli.fit import run_fit

    run_fit(files, flags, output, method, notion, by or [], features or [], seed)


@app.command()
@expand_flags
def apply(
    calibrator: CalibratorArgument,
    file: Annotated[str, Argument(metavar="FILE", help="A file or directory of predictions, or - for standard input.")],
    flags: ScoreFlags,
    output: OutputOption,
    name: Annotated[str, Option(help="The name of the new column, or its prefix with several classes.")] = "calibrated",
    probabilities: Annotated[
        bool, Option("--probabilities", help="Read probabilities, whatever unit `fit` read.", rich_help_panel=COLUMNS)
    ] = False,
    keep_missing: Annotated[bool, Option("--keep-missing", help="Write no value for a missing prediction.")] = False,
) -> None:
    """Copy a file and add the calibrated probabilities."""
    from calibrant._cli.fit import run_apply

    run_apply(calibrator, file, flags, output, name, probabilities, keep_missing)


@app.command()
@expand_flags
def update(
    calibrator: Annotated[Path, Argument(metavar="CALIBRATOR", help="A .json file, which the first run creates.")],
    flags: InputFlags,
    files: NewFilesArgument = None,
    time: TimeOption = None,
    notion: FitNotionOption = "full",
    late: Annotated[bool, Option("--late", help="Accept overlapping times. All rows must be new.")] = False,
    now: Annotated[str | None, Date(help="The time to forecast for; by default one step after the labels.")] = None,
) -> None:
    """Update an online calibrator with the model's raw scores and their labels, from a scheduled job."""
    from calibrant._cli.update import run_update

    run_update(calibrator, files or [], flags, time, notion, late, now)


@app.command()
@expand_flags
def monitor(
    state: Annotated[Path, Argument(metavar="STATE", help="A JSON or SQLite file, which the first run creates.")],
    flags: InputFlags,
    files: NewFilesArgument = None,
    row_id: Annotated[str | None, Column("--id", help="A unique id for each prediction, to match late labels.")] = None,
    by: Annotated[Names, Column(help="Also monitor each of these groups.")] = None,
    time: TimeOption = None,
    notion: FitNotionOption = "full",
    tolerance: Annotated[float | None, Option(help="The acceptable error in log-odds; 0.1 for a new state.")] = None,
    false_alarms: Annotated[float | None, Option(help="The false alarm probability; 0.05 for a new state.")] = None,
    maturity: Annotated[float | None, Option(metavar="DAYS", help="The delay until a label is final.")] = None,
    now: Annotated[str | None, Date(help="When the labels were read; by default the latest time.")] = None,
    restart: Annotated[bool, Option("--restart", help="Clear the alarm and the evidence before reading.")] = False,
    since: Annotated[str | None, Date(help="With --restart, when the fix began; by default after all rows.")] = None,
    fit: Annotated[Path | None, File(help="If there is an alarm, save a calibrator of the raw scores.")] = None,
    raw: Annotated[Names, Column(help="The model's raw scores, if --prob is calibrated.")] = None,
    stack: Annotated[bool, Option("--stack", help="Let --fit use scores that may already be calibrated.")] = False,
    plot: Annotated[Path | None, File(help="Plot the history to a .png, .svg or .pdf file.")] = None,
    json: JsonOption = False,
) -> None:
    """Monitor calibration from a scheduled job. Exits with 1 if there is an alarm, and with 0 otherwise."""
    from calibrant._cli.monitor import MonitorArguments, run_monitor

    options = {"tolerance": tolerance, "false_alarms": false_alarms, "maturity": maturity}
    spec_fields = {"by": by, "time": time, "id": row_id, "notion": notion}
    arguments = MonitorArguments(state, files or [], flags, spec_fields, options, raw or [], now, restart, since, stack)
    raise Exit(run_monitor(arguments, json, plot, fit))


@app.command()
def export(
    calibrator: CalibratorArgument,
    to: Annotated[Literal["onnx", "sql"], Option(help="The output format.")],
    output: Annotated[Path | None, Output(help="The file to write. SQL is printed by default.")] = None,
    prob: Annotated[Names, Column(help="For SQL, the prediction column. Repeat it for each class.")] = None,
    dialect: Annotated[Dialect | None, Option(help="For SQL, the database. Required for MySQL and Spark.")] = None,
    quote: Annotated[Literal['"', "`"] | None, Option(help="For other databases, the identifier quote.")] = None,
    dtype: Annotated[Literal["float32", "float64"] | None, Option(help="For ONNX, the floating-point type.")] = None,
    after: Annotated[Path | None, Option(metavar="MODEL", help="For ONNX, a model to copy and append to.")] = None,
) -> None:
    """Export a calibrator as an ONNX model or a SQL expression."""
    from calibrant._cli.fit import run_export

    run_export(calibrator, to, output, prob, dialect, quote, dtype, after)


@app.command()
def bench(
    corpus: Annotated[Path | None, Argument(help="A directory of HDF5 files in CalArena's layout.")] = None,
    output: Annotated[Path, Output(help="The directory for the results.")] = Path("bench-results"),
    tables: Annotated[Path | None, Option(help="Build the corpus from these tables with a `target` column.")] = None,
    step: Annotated[Names, Option(help=_STEP_HELP)] = None,
    modality: Annotated[Names, Option(help="Run only the binary or only the multiclass tasks.")] = None,
    method: Annotated[Names, Option(help="Run only these methods.")] = None,
    min_cal_rows: Annotated[int, Option(help="Skip classifiers with fewer calibration rows.")] = 8000,
    truth: Annotated[Literal["tabicl", "builtin"], Option(help="The learner of any missing ground truth.")] = "tabicl",
    seed: SeedOption = 0,
) -> None:
    """Run the V-ECE paper's experiments on its estimators and on Calibrant. An interrupted run resumes."""
    from calibrant._bench.pipeline import BenchmarkPipeline
    from calibrant._cli.common import show_progress

    BenchmarkPipeline(
        corpus, output, tables, modality or (), method or (), min_cal_rows, truth, seed, show_progress
    ).run(step or ())
