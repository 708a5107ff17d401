"""NannyML's CBPE on pickled tasks from standard input. NannyML needs Python 3.12 or earlier, so it runs on its own."""

import pickle
import sys
import time
import warnings

import nannyml
import numpy as np
import pandas as pd


def estimate_accuracy(reference_probs, reference_labels, new_probs):
    """Return the estimate, the ends of its band, and the seconds taken."""
    start, reference_probs, new_probs = time.perf_counter(), np.array(reference_probs), np.array(new_probs)
    is_binary = new_probs.ndim == 1
    columns = {"p": None} if is_binary else {f"p{index}": index for index in range(new_probs.shape[1])}

    def build_frame(probs):
        predicted = (probs >= 0.5) * 1 if is_binary else probs.argmax(axis=1)
        return pd.DataFrame(probs, columns=list(columns)).assign(predicted=predicted)

    estimator = nannyml.CBPE(
        metrics=["accuracy"],
        y_pred_proba="p" if is_binary else {index: name for name, index in columns.items()},
        y_pred="predicted",
        y_true="label",
        problem_type="classification_binary" if is_binary else "classification_multiclass",
        chunk_number=1,
    )
    estimator.fit(build_frame(reference_probs).assign(label=reference_labels))
    result = estimator.estimate(build_frame(new_probs)).filter(period="analysis").to_df()["accuracy"].iloc[0]
    names = "value", "lower_confidence_boundary", "upper_confidence_boundary"
    return *(float(result[name]) for name in names), time.perf_counter() - start


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    pickle.dump([estimate_accuracy(*task) for task in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
