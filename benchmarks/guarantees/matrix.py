"""How often each 5% guarantee fails under each sampling design, and what it costs in power and width.

python benchmarks/guarantees/matrix.py [--runs 400] [--seed 0] [--check NAME]... [--design TEXT]... [--output CSV]
"""

import argparse
import warnings
import zlib
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import numpy as np
import polars as pl
from checks import CHECKS
from designs import DESIGNS

from calibrant._utils.threads import set_thread_limit

MAX_FAILURE_RATE = 0.075


def run_cell(check_name, design_name, run_count, seed):
    """Return the mean of each of a check's outcomes over `run_count` samples; for widths, the median."""
    key = zlib.crc32(f"{check_name}/{design_name}".encode())
    with warnings.catch_warnings(action="ignore"), set_thread_limit(1):
        runs = [
            CHECKS[check_name](DESIGNS[design_name], np.random.default_rng([seed, key, run]))
            for run in range(run_count)
        ]
        return {
            name: float((np.nanmedian if name.startswith("width") else np.mean)([run[name] for run in runs]))
            for name in runs[0]
        }


def print_matrix(frame):
    """Print a row for each outcome, a column for each design, and then the cells above the limit."""
    is_width = pl.col("outcome").str.starts_with("width")
    is_failure_rate = ~is_width & ~pl.col("outcome").str.starts_with("power")
    designs = frame["design"].unique(maintain_order=True)
    print("; ".join(f"{index} {name}" for index, name in enumerate(designs, 1)))
    print(" " * 30 + "".join(f"{index:5}" for index in range(1, len(designs) + 1)))
    for (outcome,), cells in frame.group_by("outcome", maintain_order=True):
        print(f"{outcome[:30]:30}" + "".join(f"{100 * value:5.{int(value < 0.995)}f}" for value in cells["value"]))
    for outcome, design, value in frame.filter(is_failure_rate & (pl.col("value") > MAX_FAILURE_RATE)).rows():
        print(f"Above {MAX_FAILURE_RATE:.1%}: {outcome}; {design}: {value:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--check", action="append", choices=CHECKS)
    parser.add_argument("--design", action="append", help="Run the designs whose name contains this text.")
    parser.add_argument("--output", help="A CSV file for every cell.")
    arguments = parser.parse_args()
    designs = [name for name in DESIGNS if any(text in name for text in arguments.design or [""])]
    cells = list(product(arguments.check or CHECKS, designs))
    with ProcessPoolExecutor() as pool:
        futures = [pool.submit(run_cell, *cell, arguments.runs, arguments.seed) for cell in cells]
        records = [
            (outcome, design, value)
            for (_, design), future in zip(cells, futures, strict=True)
            for outcome, value in future.result().items()
        ]
    frame = pl.DataFrame(records, ["outcome", "design", "value"], orient="row")
    if arguments.output:
        frame.write_csv(arguments.output)
    print_matrix(frame)


if __name__ == "__main__":
    main()
