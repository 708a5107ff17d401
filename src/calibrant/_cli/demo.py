"""The `calibrant demo` command."""

from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split

import calibrant as cb


def run_demo(output: Path) -> None:
    """Train a random forest, print its calibration error before and after calibration, and save a report."""
    X, digits = load_digits(return_X_y=True)
    X_train, X_test, y_train, y = train_test_split(X, digits % 2, train_size=300, random_state=0)
    forest = RandomForestClassifier(n_estimators=200, max_depth=5, random_state=0).fit(X_train, y_train)
    probs = forest.predict_proba(X_test)[:, 1]
    performance = f"is right on {forest.score(X_test, y):.0%} of {len(y):,} new ones"
    print(f"A random forest tells odd handwritten digits from even ones, and {performance}.")
    print(f"  {cb.calibration_error(probs, y)}")

    n_fit = len(y) // 2
    calibrated = cb.Calibrator().fit(probs[:n_fit], y[:n_fit]).predict_proba(probs[n_fit:])
    brier_before, brier_after = cb.brier_score(probs[n_fit:], y[n_fit:]), cb.brier_score(calibrated, y[n_fit:])
    print(f"After fitting a calibrator to {n_fit} of them, on the other {len(y) - n_fit}:")
    print(f"  {cb.calibration_error(calibrated, y[n_fit:])}")
    print(f"  The Brier score falls from {brier_before:.3f} to {brier_after:.3f}.")

    cb.report(probs, y, title="Calibration of a random forest on odd and even digits").save(output)
    print(f"Wrote {output}. Open it in a browser.")
