"""The input flags that several commands share, and their conversion to an `InputSpec` and back to arguments."""

# ruff: noqa: RUF009 (the functions in the field defaults return `dataclasses.field`)

import functools
import inspect
import shlex
import zoneinfo
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from calibrant._io.ambiguity import MAX_INTERPRETATIONS, AmbiguousInputError

if TYPE_CHECKING:
    from calibrant._maps.input_spec import InputSpec

# The titles of the panels in `--help`.
COLUMNS, _PARSING, _CENSORING = "Columns", "File parsing", "Censored outcomes"

_UNITS = "percent", "log-probs", "odds"
_EXCLUSIVE_FLAGS = {
    "events": ("label", "soft", "pred", "duration", "event_if"),
    "soft": ("trials", "pred", "duration", "event_if"),
    "duration": ("trials", "pred", "no_censoring", "event_if"),
    "positive": ("cause", "censored", "event_if"),
    "pred": ("event_if", "survival"),
    "cluster": ("independent",),
}
_REQUIRED_FLAGS = {
    "duration": "horizon",
    "horizon": "duration",
    "cause": "duration",
    "censored": "duration",
    "on": "labels",
}
# Values of a spec's field that are set by a switch with a different name.
_SWITCH_FLAGS: dict[tuple[str, object], str] = {
    ("survival", False): "--risk",
    ("header", False): "--no-header",
    ("outcome", "shares"): "--soft",
    **{("unit", unit): f"--{unit}" for unit in _UNITS},
}


def _make_option(metavar: str | None, help: str, panel: str = COLUMNS, *names: str, default: Any = None) -> Any:
    """Return a dataclass field for an option, whose flag is derived from the field's name unless `names` are given."""
    option = typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel, show_default=False)
    return field(default=default, metadata={"option": option})


def _make_switch(name: str, help: str, panel: str = COLUMNS) -> Any:
    """Return a dataclass field for a Boolean flag. A pair such as "--on/--off" defaults to None."""
    return _make_option(None, help, panel, name, default=None if "/" in name else False)


@dataclass(frozen=True)
class ScoreFlags:
    """The flags that select the prediction columns and control how a file is parsed."""

    prob: list[str] | None = _make_option("COL", "Prediction columns, separated by commas or matched as in 'p_*'.")
    percent: bool = _make_switch("--percent", "The predictions are percentages without a % sign.")
    log_probs: bool = _make_switch("--log-probs", "The predictions are log-probabilities.")
    odds: bool = _make_switch("--odds", "The predictions are decimal odds. With one per class, they are normalized.")
    logits: bool = _make_switch("--logits", "The predictions are logits or decision scores.")
    missing: list[str] | None = _make_option("TEXT", "An additional missing-value marker, such as -999.", _PARSING)
    decimal: Literal[".", ","] | None = _make_option(None, "The decimal separator.", _PARSING)
    date_order: Literal["dmy", "mdy", "ymd"] | None = _make_option(None, "The field order in dates.", _PARSING)
    epoch: Literal["spreadsheet", "unix", "unix-ms"] | None = _make_option(
        None, "The origin and unit of numeric dates.", _PARSING
    )
    time_zone: str | None = _make_option("NAME", "The zone of times without an offset; UTC by default.", _PARSING)
    header: bool | None = _make_switch("--header/--no-header", "Whether the first row is a header.", _PARSING)
    sheet: str | None = _make_option("NAME", "The worksheet to read.", _PARSING)
    encoding: str | None = _make_option("NAME", "The text encoding.", _PARSING)
    no_quotes: bool = _make_switch("--no-quotes", "Treat quotes as ordinary characters.", _PARSING)

    def build_spec(self, **overrides: Any) -> "InputSpec":
        """Return the `InputSpec` for these flags. `overrides` are spec fields that a command sets itself."""
        from calibrant._maps.input_spec import InputSpec

        units = [unit for unit in _UNITS if getattr(self, unit.replace("-", "_"))]
        if len(units) > 1 or (units and self.logits):
            raise ValueError("Pass only one of --percent, --log-probs, --odds and --logits.")
        if self.time_zone and self.time_zone not in zoneinfo.available_timezones():
            raise ValueError(f"--time-zone must be a name such as Europe/Paris or UTC; got {self.time_zone!r}.")
        values = vars(self) | {"unit": units[0] if units else None} | overrides
        spec_fields: dict[str, Any] = {}
        for spec_field in fields(InputSpec):
            if (value := values.get(spec_field.name)) is not None:
                spec_fields[spec_field.name] = tuple(value) if isinstance(value, list) else value
        return InputSpec(**spec_fields)


@dataclass(frozen=True)
class InputFlags(ScoreFlags):
    """`ScoreFlags`, and the flags that select the outcomes, weights and clusters."""

    label: list[str] | None = _make_option("COL", "The outcomes: one column, one-hot columns or a .npy file.")
    pred: str | None = _make_option("COL", "The predicted class, if --prob is the confidence in that class.")
    soft: bool = _make_switch("--soft", "The outcomes are soft labels, such as 0.5 for a draw.")
    event_if: str | None = _make_option("CONDITION", "Define the event from a numeric outcome, as in '<=0'.")
    events: list[str] | None = _make_option("COL", "Event counts, or one column of counts per class.")
    trials: str | None = _make_option("COL", "The number of observations that each row represents.")
    duration: str | None = _make_option("COL", "Follow-up times. --label is then the final status.", _CENSORING)
    horizon: float | None = _make_option("T", "The prediction horizon, in the unit of --duration.", _CENSORING)
    cause: str | None = _make_option("VALUE", "The status that denotes the predicted event.", _CENSORING)
    censored: list[str] | None = _make_option("VALUE", "The censored statuses, separated by commas.", _CENSORING)
    survival: bool | None = _make_switch("--survival/--risk", "Whether --prob is survival or risk.", _CENSORING)
    no_censoring: bool = _make_switch("--no-censoring", "No column is a follow-up time.", _CENSORING)
    labels: str | None = _make_option("FILE", "A separate file that contains the outcomes.")
    on: str | None = _make_option("COL", "The key column that joins --labels to the predictions.")
    weight: str | None = _make_option("COL", "Sample weights.")
    cluster: list[str] | None = _make_option("COL", "Cluster ids. Rows of one cluster are treated as dependent.")
    independent: bool = _make_switch("--independent", "The rows are independent; no column is a cluster.", _PARSING)
    drop_missing: bool = _make_switch("--drop-missing", "Drop rows that have a missing value.")
    task: Literal["classes", "models"] | None = _make_option(
        None, "Whether several --prob columns are classes or models.", _PARSING, "--as"
    )
    positive: str | None = _make_option("LABEL", "The class whose probability is in --prob.", _PARSING)
    classes: str | None = _make_option("LABELS", "The class of each --prob column, separated by commas.", _PARSING)

    def resolve_label_file(self) -> InputFlags:
        """Return these flags with --label moved to --labels if it names a NumPy file."""
        if self.label and len(self.label) == 1 and self.label[0].endswith(".npy") and Path(self.label[0]).is_file():
            return replace(self, label=None, labels=self.label[0])
        return self

    def _check_combinations(self) -> None:
        passed = [name for name, value in vars(self).items() if value is not None and value is not False]
        for name, conflicting_names in _EXCLUSIVE_FLAGS.items():
            for other in conflicting_names:
                if name in passed and other in passed:
                    raise ValueError(f"--{name} and --{other} are mutually exclusive.".replace("_", "-"))
        for name, required in _REQUIRED_FLAGS.items():
            if name in passed and required not in passed:
                raise ValueError(f"--{name} requires --{required}.")

    def build_spec(self, notion: str = "full", **overrides: Any) -> "InputSpec":
        """Check the combination of flags, and return their `InputSpec`. `notion` is the value of --notion."""
        self._check_combinations()
        derived = {
            "label": self.events or self.label,
            "outcome": "counts" if self.events else "shares" if self.soft else None,
            "classes": [name.strip() for name in self.classes.split(",")] if self.classes else None,
            "task": "multi-label" if notion == "multi-label" else self.task,
        }
        return super().build_spec(**(derived | overrides))


def expand_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate a Typer command so that it has one option for each field of its `flags` parameter's dataclass."""
    parameters = dict(inspect.signature(command).parameters)
    flags_class = parameters.pop("flags").annotation
    for flag in fields(flags_class):
        annotation = Annotated[flag.type, flag.metadata["option"]]  # type: ignore[name-defined]
        parameters[flag.name] = inspect.Parameter(
            flag.name, inspect.Parameter.KEYWORD_ONLY, default=flag.default, annotation=annotation
        )

    @functools.wraps(command)
    def run_command(**arguments: object) -> None:
        flags = flags_class(**{flag.name: arguments.pop(flag.name) for flag in fields(flags_class)})
        command(flags=flags, **arguments)

    run_command.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    run_command.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    return run_command


def _format_flag(name: str, value: Any) -> list[str]:
    """Return the arguments that set the field `name` to `value`."""
    flag = "--as" if name == "task" else f"--{name.replace('_', '-')}"
    if isinstance(value, list | tuple):
        # --missing is never split at commas, and a column name may contain one.
        if name == "missing" or (name != "classes" and any("," in item for item in value)):
            return [argument for item in value for argument in (flag, item)]
        return [flag, ",".join(value)]
    if (name, value) in _SWITCH_FLAGS:
        return [_SWITCH_FLAGS[name, value]]
    if isinstance(value, bool) or value is None:
        return [flag] if value else []
    return [flag, f"{value:.15g}" if isinstance(value, float) else value]


def format_flags(values: Mapping[str, Any]) -> list[str]:
    """Return the arguments that set `values`, which are fields of `InputSpec` or of `InputFlags`."""
    if values.get("outcome") == "counts":
        values = {"events" if name == "label" else name: value for name, value in values.items() if name != "outcome"}
    return [argument for name, value in values.items() for argument in _format_flag(name, value)]


def _remove_options(arguments: Sequence[str], values: Mapping[str, Any]) -> Iterator[str]:
    """Yield `arguments` without the options, and their values, that `format_flags(values)` would repeat."""
    formatted_flags = [_format_flag(name, value) for name, value in values.items()]
    options = {formatted[0] for formatted in formatted_flags if len(formatted) > 1}
    iterator = iter(arguments)
    for argument in iterator:
        if argument in options:
            next(iterator, None)
        elif argument.partition("=")[0] not in options:
            yield argument


def format_ambiguity(error: AmbiguousInputError, command: Sequence[str]) -> list[str]:
    """Return the lines of the message for `error`, which `command` raised.

    Each interpretation is shown as a complete command line, or as a comment if it needs more input from the user.
    """
    commands, comments = [], []
    for description, changes, requirement in error.interpretations:
        if requirement:
            condition = f"If {description}, add" if description else "With"
            comments.append(f"  # {condition} {shlex.join(format_flags(changes))}: {requirement}")
        else:
            line = shlex.join([*_remove_options(command, changes), *format_flags(changes)])
            commands.append(f"  {line}  # {description}" if description else f"  {line}")
    lines = [f"{error} Run the one that fits:" if commands else str(error), *comments, *commands]
    if len(error.interpretations) >= MAX_INTERPRETATIONS:
        lines.append("  # There may be more.")
    return lines
