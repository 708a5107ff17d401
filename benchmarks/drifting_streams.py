"""Streams of predictions whose calibration drifts: real ones, and simulated families with a seed."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import expit, softmax

DATA_DIRECTORY = Path(os.environ.get("CALIBRANT_DATA", "data"))
MODELS = "p_linear", "p_forest", "p_boosted"
BINARY_FAMILIES = "calibrated", "constant", "random walk", "jumps", "seasonal", "step noise", "reversal", "rare"
MULTICLASS_FAMILIES = "calibrated classes", "label shift", "temperature drift"


class Stream(NamedTuple):
    family: str
    name: str
    probs: np.ndarray
    labels: np.ndarray
    batches: np.ndarray  # consecutive integers from 0


def load_real_streams(names=("electricity", "nebraska_rain", "robot")):
    for name in names:
        frame = pl.read_parquet(DATA_DIRECTORY / "streams" / f"{name}.parquet")
        for model in MODELS:
            probs = np.array(frame[model].to_list())
            probs = probs if probs.ndim == 1 else probs / probs.sum(axis=1, keepdims=True)
            yield Stream(name, model, probs, frame["label"].to_numpy().astype(int), frame["batch"].to_numpy())


def load_forecast_streams():
    """Yield basketball forecasts by month, and solar flare forecasts by week."""
    games = pl.read_csv(DATA_DIRECTORY / "files/nba_games.csv").sort("date")
    months = games["date"].str.slice(0, 7).rank("dense").to_numpy() - 1
    yield Stream("basketball", "prob1", games["prob1"].to_numpy(), games["prob1_outcome"].to_numpy(), months)
    flares = pl.read_csv(DATA_DIRECTORY / "files/SF.FC.C1.csv", null_values="NA", infer_schema_length=None)
    for model in ("NOAA", "SIDC", "DAFFS", "CLIM120"):
        frame = flares.drop_nulls(model)
        yield Stream("flares", model, frame[model].to_numpy(), frame["rlz.C1"].to_numpy(), np.arange(len(frame)) // 7)


def simulate_binary_stream(family, seed):
    rng = np.random.default_rng([seed, BINARY_FAMILIES.index(family)])
    batch_count, batch_size = rng.integers(40, 160), int(np.exp(rng.uniform(np.log(30), np.log(1000))))
    batch_size = max(batch_size, 500) if family == "rare" else batch_size
    batches, steps = np.arange(batch_count).repeat(batch_size), np.arange(batch_count)
    center = -5 if family == "rare" else rng.uniform(-2.5, 0.5)
    centered = rng.uniform(0.8, 2) * rng.normal(size=len(batches)) + 0.3 * rng.normal(size=batch_count)[batches]
    shift, slope, noise = np.zeros(batch_count), np.ones(batch_count), rng.normal(size=(2, batch_count))
    if family == "constant":
        shift, slope = shift + 0.6 * noise[0, 0], slope * np.exp(0.4 * noise[1, 0])
    elif family in ("random walk", "rare"):
        shift, slope = np.cumsum(noise[0]) * rng.uniform(0.02, 0.2), np.exp(np.cumsum(noise[1]) * 0.03)
    elif family == "jumps":
        regimes = np.cumsum(rng.random(batch_count) < 0.04)
        shift, slope = noise[0, regimes] * (regimes > 0), np.exp(0.4 * noise[1, regimes] * (regimes > 0))
    elif family == "seasonal":
        shift = rng.uniform(0.3, 1) * np.sin(2 * np.pi * steps / rng.uniform(7, 50))
    elif family == "step noise":
        shift = rng.uniform(0.2, 0.8) * noise[0]
    elif family == "reversal":
        slope = np.cos(steps * rng.uniform(0.02, 0.1))
    true_probs = expit(center + shift[batches] + slope[batches] * centered)
    return Stream(family, str(seed), expit(center + centered), (rng.random(len(batches)) < true_probs) * 1, batches)


def simulate_multiclass_stream(family, seed):
    rng = np.random.default_rng([seed, 100 + MULTICLASS_FAMILIES.index(family)])
    batch_count, batch_size, class_count = 60, rng.integers(50, 500), (3, 5, 10, 30)[seed % 4]
    batches = np.arange(batch_count).repeat(batch_size)
    logits = true_logits = rng.uniform(1.5, 3) * rng.normal(size=(len(batches), class_count))
    if family == "label shift":
        true_logits = logits + 0.15 * np.cumsum(rng.normal(size=(batch_count, class_count)), axis=0)[batches]
    elif family == "temperature drift":
        true_logits = logits * np.exp(-0.3 + 0.06 * np.cumsum(rng.normal(size=batch_count)))[batches, None]
    labels = (true_logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return Stream(family, str(seed), softmax(logits, axis=1), labels, batches)


def simulate_streams(seeds):
    yield from (simulate_binary_stream(family, seed) for family in BINARY_FAMILIES for seed in seeds)
    yield from (simulate_multiclass_stream(family, seed) for family in MULTICLASS_FAMILIES for seed in seeds)
