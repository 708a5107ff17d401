"""Whole-process time and peak memory, on inputs from small to huge.

python benchmarks/scale.py TEMPORARY_DIRECTORY
"""

import subprocess
import sys
from pathlib import Path

from calibrant._bench.timing import measure_process

CALIBRANT = str(Path(sys.executable).with_name("calibrant"))


def simulate_batch(n, seed):
    import numpy as np

    rng = np.random.default_rng(seed)
    p = rng.random(n)
    return p, (rng.random(n) < 0.9 * p + 0.05).astype(np.int8)


def write_inputs(directory):
    import numpy as np
    import polars as pl

    def make_frame(n, seed):
        return pl.DataFrame(simulate_batch(n, seed), schema=["prob", "label"]).with_columns(site=np.arange(n) % 10)

    for n in (1000, 100_000, 10_000_000):
        make_frame(n, 0).write_csv(f"{directory}/{n}.csv")
    for n in (10_000_000, 100_000_000):
        frame = pl.concat([make_frame(5_000_000, seed) for seed in range(n // 5_000_000)])
        frame.with_columns(user=pl.int_range(n) // 10).write_parquet(f"{directory}/{n}.parquet")


def run_stream(n_samples):
    import calibrant as cb

    batches, accumulator = [simulate_batch(1_000_000, seed) for seed in range(10)], cb.Accumulator()
    for index in range(int(n_samples) // 1_000_000):
        accumulator.update(*batches[index % 10])
    accumulator.calibration_error()


def run_many_classes():
    import numpy as np

    import calibrant as cb
    from calibrant._bench.simulations import draw_labels
    from calibrant._kernels.logistic import softmax

    rng, labels, errors = np.random.default_rng(0), [], []
    x, bias = rng.standard_normal((50_000, 1000), np.float32), rng.normal(0, 0.3, 1000)
    x *= 2
    x[np.arange(50_000), rng.integers(1000, size=50_000)] += 11
    for block in np.split(x, 100):
        true_probs = softmax(0.85 * block + bias)
        labels.append(draw_labels(true_probs, rng))
        errors.append(np.abs(true_probs - softmax(block)).sum(axis=1).mean())
    result = cb.calibration_error(x, np.concatenate(labels), logits=True)
    print(f"estimate {result.estimate:.3f} ({result.low:.3f} to {result.high:.3f}), truth {np.mean(errors):.3f}")


def measure_command(name, command, directory):
    output, seconds, megabytes = measure_process(command, directory)
    print(f"| {name} | {seconds:.2f} s | {megabytes:.0f} MB | {output.strip() if '--classes' in command else ''} |")


def main(directory):
    script_command = [sys.executable, str(Path(__file__).resolve())]
    subprocess.run([*script_command, "--write", directory], check=True)
    commands = ["--help", "report 1000.csv -o report.html"]
    for n in (1000, 100_000, 10_000_000):
        commands += [
            f"report {n}.csv",
            f"check {n}.csv --max-error 0.2",
            f"fit {n}.csv -o c.json",
            f"apply c.json {n}.csv -o out.csv",
        ]
    commands += [
        "table 1000.csv",
        "table 100000.csv --by site",
        "export c.json --to sql -o c.sql",
        "report 10000000.parquet",
        "report 100000000.parquet",
        "report 100000000.parquet --by site",
        "report 100000000.parquet --cluster user",
    ]
    for command in commands:
        measure_command(f"`calibrant {command}`", [CALIBRANT, *command.split()], directory)
    for n_samples in (10**8, 10**9):
        measure_command(
            f"`Accumulator`, {n_samples:,} binary rows", [*script_command, "--stream", str(n_samples)], directory
        )
    measure_command("`calibration_error`, 50,000 x 1,000 float32 logits", [*script_command, "--classes"], directory)


if __name__ == "__main__":
    jobs = {"--write": write_inputs, "--stream": run_stream, "--classes": run_many_classes}
    jobs[sys.argv[1]](*sys.argv[2:]) if sys.argv[1] in jobs else main(sys.argv[1])
