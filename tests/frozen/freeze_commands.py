"""Write the files that the command line saves, with the output that later releases must reproduce from them.

    python tests/frozen/freeze_commands.py tests/frozen/vN/commands

Run it once, with the release that introduces format N.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl

FIT_FLAGS = {
    "percent": "--prob percent --label label --percent",
    "odds": "--prob odds --label label --odds",
    "log-probs": "--prob log_prob --label label --log-probs",
    "logits": "--prob logit --label label",
    "positive": "--prob prob --label word --positive spam",
    "features": "--prob prob --label label --features amount,day,site",
}


def build_table():
    rng, n_rows = np.random.default_rng(0), 400
    probs, amounts = rng.uniform(0.02, 0.98, n_rows).round(3), rng.integers(100, size=n_rows)
    labels = (rng.random(n_rows) < probs ** np.where(amounts > 50, 4, 0.4)).astype(int)
    return pl.DataFrame(
        {
            "prob": probs,
            "percent": (100 * probs).round(1),
            "odds": (1 / probs).round(3),
            "log_prob": np.log(probs).round(3),
            "logit": np.log(probs / (1 - probs)).round(3),
            "label": labels,
            "word": np.array(["ham", "spam"])[labels],
            "amount": amounts,
            "day": np.datetime64("2026-01-01") + (np.arange(n_rows) // 20).astype("timedelta64[D]"),
            "site": rng.choice(["north", "south"], n_rows),
        }
    )


def freeze_commands(directory):
    def run_command(command):
        assert subprocess.run([sys.executable, "-m", "calibrant", *command.split()], cwd=directory).returncode < 2

    directory.mkdir(parents=True)
    build_table().write_parquet(directory / "table.parquet")
    expected = {}
    for name, flags in FIT_FLAGS.items():
        run_command(f"fit table.parquet {flags} -o {name}.json")
        run_command(f"apply {name}.json table.parquet -o output.parquet")
        expected[name] = pl.read_parquet(directory / "output.parquet")["calibrated"].head(50)
    run_command("monitor monitor.json table.parquet --prob percent --label label --percent --time day")
    pl.DataFrame(expected).write_parquet(directory / "expected.parquet")
    for name in ("output.parquet", "monitor.json.lock"):
        (directory / name).unlink(missing_ok=True)


if __name__ == "__main__":
    freeze_commands(Path(sys.argv[1]))
