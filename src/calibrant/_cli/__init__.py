"""The `calibrant` command. Imports are deferred to keep its startup fast."""

import io
import sys
import warnings

_SINGLE_VALUE_FLAGS = "time", "weight", "duration", "cause", "event-if", "trials", "pred", "labels", "on", "id"
_ERROR_EXIT_STATUS = 2


def _print_diagnostic(severity: str, *lines: object) -> None:
    from calibrant._utils.text import to_printable

    print(f"{severity}:", "\n".join(map(to_printable, lines)), file=sys.stderr)


def _check_repeated_flags(arguments: list[str]) -> None:
    """Raise ValueError if a single-valued flag is repeated, since the parser would silently keep the last value."""
    names = [argument[2:].partition("=")[0] for argument in arguments if argument.startswith("--")]
    for name in names:
        if name in _SINGLE_VALUE_FLAGS and names.count(name) > 1:
            raise ValueError(f"--{name} takes one value, and was given several.")


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`, by default `sys.argv`. Invalid input prints one message and exits with 2."""
    from calibrant._cli.app import app
    from calibrant._cli.flags import format_ambiguity
    from calibrant._io.ambiguity import AmbiguousInputError
    from calibrant._utils.limits import MissingExtraError

    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may not cover a column name
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *args, **kwargs: _print_diagnostic("Warning", message)
        try:
            _check_repeated_flags(arguments)
            app(arguments, prog_name="calibrant")
            return
        except AmbiguousInputError as error:
            _print_diagnostic("Error", *format_ambiguity(error, ["calibrant", *arguments]))
        except (ValueError, OSError, MissingExtraError) as error:
            _print_diagnostic("Error", error)
        except Exception as error:
            # An uncaught exception would exit with 1, which `check` and `monitor` reserve for miscalibration.
            if type(error).__module__.startswith("polars"):
                _print_diagnostic("Error", f"A file could not be read or written: {str(error).splitlines()[0]}")
            else:
                sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(_ERROR_EXIT_STATUS)
