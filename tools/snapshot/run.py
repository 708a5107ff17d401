"""Record Calibrant's public behavior, or compare it with a recorded snapshot.

    python tools/snapshot/run.py list [PATTERN...]
    python tools/snapshot/run.py record FILE [PATTERN...]
    python tools/snapshot/run.py compare FILE [PATTERN...] [--rtol 1e-9] [--atol 0]

A PATTERN is a substring of case names. `record` with patterns updates only the matching cases of an existing FILE.
`compare` exits with status 1 on a difference. Changes to exception messages, warning messages, stderr and `--help`
are notices, which do not affect the exit status. Snapshots are comparable only within one machine and environment.
"""

import argparse
import contextlib
import importlib
import json
import os
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

CASE_MODULES = ("metrics", "analysis", "calibrators", "production", "integrations", "cli", "invalid")
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "POLARS_MAX_THREADS": "1",
    "MPLBACKEND": "Agg",
    "COLUMNS": "120",
    "NO_COLOR": "1",
}


def parse_arguments():
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    for name in ("list", "record", "compare"):
        command = commands.add_parser(name)
        if name != "list":
            command.add_argument("file", type=Path)
            command.add_argument("--durations", type=int, default=0, help="number of slowest cases to print")
        command.add_argument("patterns", nargs="*")
        if name == "compare":
            command.add_argument("--rtol", type=float, default=1e-9, help="relative tolerance")
            command.add_argument("--atol", type=float, default=0.0, help="absolute tolerance")
            command.add_argument("--max-differences", type=int, default=3, help="number to print per case")
    return parser.parse_args()


def select_names(names, patterns):
    """Return the `names` that contain any of `patterns`, or all of them if `patterns` is empty."""
    return [name for name in names if not patterns or any(pattern in name for pattern in patterns)]


def run_case(function):
    """Call `function` in a temporary directory and return its serialized value or exception, and its warnings."""
    from serialization import NOTICE_KEY, get_public_type_name, serialize_value

    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        for category in (DeprecationWarning, ImportWarning, ResourceWarning):
            warnings.simplefilter("ignore", category)
        try:
            result = {"value": serialize_value(function())}
        except Exception as error:
            result = {"exception": get_public_type_name(type(error)), "message": {NOTICE_KEY: str(error)}}
        result["warnings"] = sorted({get_public_type_name(warning.category) for warning in caught})
        result["warning_messages"] = {NOTICE_KEY: "\n".join(sorted({str(warning.message) for warning in caught}))}
        return json.loads(json.dumps(result).replace(os.getcwd(), "<directory>"))


def run_cases(cases, slowest_count):
    """Run `cases`, print the CPU time per top-level prefix, and return the results by name."""
    results, durations, prefix_durations = {}, Counter(), Counter()
    for name, function in cases.items():
        start = time.process_time()
        results[name] = run_case(function)
        durations[name] = time.process_time() - start
        prefix_durations[name.partition("/")[0]] += durations[name]
    for name, seconds in durations.most_common(slowest_count):
        print(f"{seconds:6.2f} s  {name}")
    print(", ".join(f"{prefix} {seconds:.1f} s" for prefix, seconds in prefix_durations.items()))
    return results


def record_snapshot(results, arguments):
    """Write `results` and return 0, or return 1 if a case raises without being under `invalid/`, or vice versa."""
    unexpected = [name for name, result in results.items() if ("exception" in result) != name.startswith("invalid/")]
    for name in unexpected:
        print(f"UNEXPECTED {name}: {results[name].get('exception', 'no exception')} {results[name].get('message', '')}")
    if unexpected:
        print(f"{arguments.file} was not written.")
        return 1
    snapshot = json.loads(arguments.file.read_text()) if arguments.patterns and arguments.file.exists() else {}
    for name in select_names(snapshot, arguments.patterns):
        del snapshot[name]
    arguments.file.write_text(json.dumps(snapshot | results))
    print(f"Recorded {len(results)} cases in {arguments.file}.")
    return 0


def compare_snapshot(results, snapshot, arguments):
    """Print the differences between `results` and `snapshot`, and return the exit status."""
    from comparison import find_differences

    failure_count = notice_count = 0
    for name in dict.fromkeys([*results, *select_names(snapshot, arguments.patterns)]):
        if name not in results or name not in snapshot:
            print(f"DIFF {name}: missing from the {'snapshot' if name in results else 'cases'}")
            failure_count += 1
            continue
        differences = list(find_differences(snapshot[name], results[name], arguments.rtol, arguments.atol))
        if failures := [difference for difference in differences if not difference.is_notice]:
            failure_count += 1
            relative = [failure.relative for failure in failures if failure.relative is not None]
            suffix = f", largest relative difference {max(relative):.2g}" if relative else ""
            print(f"DIFF {name}: {len(failures)} values{suffix}")
            for failure in failures[: arguments.max_differences]:
                print(f"  {failure}")
        elif differences:
            notice_count += 1
            print(f"notice {name}: {differences[0]}")
    print(f"{len(results)} cases: {failure_count} differ, {notice_count} with notices only.")
    return int(failure_count > 0)


def main():
    """Run the selected command and return its exit status."""
    arguments = parse_arguments()
    snapshot = json.loads(arguments.file.read_text()) if arguments.command == "compare" else None
    # Native libraries read these variables on import, so every import of NumPy must come later.
    os.environ.update(ENVIRONMENT)
    cases = {}
    for module in CASE_MODULES:
        for name, function in importlib.import_module(f"cases_{module}").generate_cases():
            if name in cases:
                raise ValueError(f"Duplicate case name {name!r}.")
            cases[name] = function
    if unmatched := [pattern for pattern in arguments.patterns if not select_names(cases, [pattern])]:
        print(f"No case name contains {unmatched}.", file=sys.stderr)
        return 2
    cases = {name: cases[name] for name in select_names(cases, arguments.patterns)}
    if arguments.command == "list":
        print("\n".join(cases))
        return 0
    print(f"Package: {Path(sys.modules['calibrant'].__file__).parent}")
    results = run_cases(cases, arguments.durations)
    return record_snapshot(results, arguments) if snapshot is None else compare_snapshot(results, snapshot, arguments)


if __name__ == "__main__":
    sys.exit(main())
