"""Cases for the command line, run in process."""

import contextlib
import io
import json
import shlex
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from inputs import CLASS_NAMES, compute_logits, make_binary, make_dates, make_features, make_follow_up, make_multiclass
from serialization import NOTICE_KEY, read_file

from calibrant._cli import main

COMMANDS = ("demo", "report", "table", "check", "fit", "apply", "update", "monitor", "export", "bench")
WRITERS = {".csv": "write_csv", ".parquet": "write_parquet", ".jsonl": "write_ndjson", ".xlsx": "write_excel"}
COLUMNS = "--prob prob --label label"
SCENARIOS = {
    "demo": ["demo -o demo.html"],
    "report/inferred": ["report simple.csv"],
    "report/full": [f"report scores.csv {COLUMNS} --by site --time day --full -o out.json"],
    "report/models": ["report scores.parquet --prob prob,other --label label --weight weight --cluster user --json"],
    "report/classes": ["report classes.jsonl --prob 'p_*' --label label"],
    "report/logits": ["report scores.xlsx --prob logit --logits --label label"],
    "report/counts": ["report counts.csv --prob prob --events events --trials trials"],
    "report/censored": ["report survival.csv --prob prob --label status --duration time --horizon 5"],
    "report/joined": ["report unlabeled.csv --prob prob --labels labels.csv --on id --label label"],
    "table": [f"table scores.csv {COLUMNS} -o out.{suffix}" for suffix in ("md", "tex", "csv")],
    "check/statuses": [f"check scores.csv {COLUMNS} --max-error {limit}" for limit in (0.3, 0.001, 0.08)],
    "check/groups": [f"check scores.csv {COLUMNS} --max-ratio 2 --by site --json"],
    **{
        f"fit_apply/{suffix}": [
            f"fit scores.{suffix} {COLUMNS} --method {method} -o model.json",
            f"apply model.json scores.{suffix} -o out.{suffix}",
        ]
        for suffix, method in (("csv", "calibrant"), ("parquet", "isotonic"), ("jsonl", "platt"), ("xlsx", "beta"))
    },
    "fit_apply/classes": [
        "fit classes.csv --prob 'p_*' --label label --method temperature -o model.json",
        "apply model.json classes.csv -o out.parquet",
    ],
    "export": [
        "fit scores.csv --prob percent --percent --label label --method platt -o model.json",
        "export model.json --to sql --dialect mysql",
        "export model.json --to sql -o out.sql",
        "export model.json --to onnx -o out.onnx",
    ],
    "update": [f"update online.json scores.csv {COLUMNS} --time day"] * 2 + ["apply online.json scores.csv -o out.csv"],
    "monitor/alarm": [
        f"monitor state.json drift.csv {COLUMNS} --time day --by site",
        "monitor state.json drift.csv",
        "monitor state.json --fit patch.json --plot out.png --json",
        "monitor state.json --restart",
    ],
    "monitor/ids": [
        "monitor state.db unlabeled.csv --prob prob --id id --time day --maturity 3",
        "monitor state.db --labels labels.csv --on id --json",
    ],
    "errors": [
        "report absent.csv",
        "report scores.csv --prob absent",
        "report scores.csv --prob logit --label label",
        "report scores.csv --time day --time id",
        "check simple.csv",
        "fit simple.csv --method absent -o model.json",
        "apply simple.csv simple.csv -o out.csv",
        "bench absent",
    ],
    "help": ["--help", "--version", *(f"{command} --help" for command in COMMANDS)],
}


def make_tables():
    """Return the input tables by file stem."""
    probs, labels, _ = make_binary()
    row_index = np.arange(len(probs))
    scores = make_features().with_columns(
        id=row_index,
        prob=probs,
        other=probs**1.3,
        logit=compute_logits(probs),
        percent=100 * probs,
        label=labels,
        day=make_dates(),
        weight=0.5 + row_index % 3,
        user=row_index // 4,
    )
    vectors, indices, _ = make_multiclass(3)
    classes = pl.DataFrame(vectors, schema=[f"p_{name}" for name in CLASS_NAMES])
    return {
        "scores": scores,
        "simple": scores.select("prob", "label"),
        "drift": scores.with_columns(label=make_binary(shift=2.5)[1]),
        "unlabeled": scores.select("id", "prob", "day"),
        "labels": scores.select("id", "label").reverse(),
        "classes": classes.with_columns(label=np.array(CLASS_NAMES)[indices]),
        "counts": pl.DataFrame({"prob": [0.02, 0.1, 0.3], "events": [30, 85, 170], "trials": [900, 700, 500]}),
        "survival": pl.DataFrame(dict(zip(("prob", "time", "status"), make_follow_up(), strict=True))),
    }


def run_command(command):
    """Return the exit status, stdout and stderr of `command`."""
    stdout, stderr, status = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            main(shlex.split(command))
        except SystemExit as error:
            status = error.code or 0
    output = stdout.getvalue()
    if "--help" in command:
        output = {NOTICE_KEY: output}
    elif "--json" in command and output:
        output = json.loads(output)
    return {"status": status, "stdout": output, "stderr": {NOTICE_KEY: stderr.getvalue()}}


def run_scenario(commands, allows_errors):
    """Write the input files that `commands` name, run the commands, and read every file that they create."""
    tables = make_tables()
    paths = {Path(word) for command in commands for word in shlex.split(command)}
    input_paths = {path for path in paths if path.stem in tables and path.suffix in WRITERS}
    for path in input_paths:
        getattr(tables[path.stem], WRITERS[path.suffix])(path)
    results = [run_command(command) for command in commands]
    for command, result in zip(commands, results, strict=True):
        if result["status"] == 2 and not allows_errors:
            raise RuntimeError(f"{command!r} exited with status 2: {result['stderr'][NOTICE_KEY]}")
    output_paths = sorted(path for path in Path().rglob("*") if path.is_file() and path not in input_paths)
    return {"commands": results, "files": {str(path): read_file(path) for path in output_paths}}


def run_benchmark():
    """Run both experiments on a corpus of one classifier, and return the result tables without timing columns."""
    import h5py

    Path("corpus").mkdir()
    with h5py.File("corpus/example-binary.h5", "w") as corpus, h5py.File("corpus/ground-truth-binary.h5", "w") as truth:
        for seed, split in enumerate(("cal", "test")):
            probs, labels, _ = make_binary(seed=seed)
            corpus[f"data/model/probas_{split}"], corpus[f"data/model/labels_{split}"] = probs, labels
        truth["data/model/probas_true"] = probs**0.8
    options = (
        "--modality binary --method Isotonic-CV --min-cal-rows 0 --truth builtin --step experiment1 --step experiment2"
    )
    result = run_command(f"bench corpus -o out {options}")
    if result["status"]:
        raise RuntimeError(f"bench exited with status {result['status']}: {result['stderr'][NOTICE_KEY]}")
    tables = {
        str(path): pl.read_csv(path).select(pl.exclude("^.*(time|seconds).*$")) for path in Path("out").rglob("*.csv")
    }
    return {"stdout": result["stdout"], "files": tables}


def generate_cases():
    """Yield the name and function of each case."""
    for name, commands in SCENARIOS.items():
        yield f"cli/{name}", partial(run_scenario, commands, allows_errors=name == "errors")
    yield "cli/bench", run_benchmark
