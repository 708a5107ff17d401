"""Gradient-boosted trees from LightGBM.

One booster is trained without each validation fold. All stop at the same round, and the model is their mean.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from calibrant._maps.features import MAX_LEAVES, Forest, sum_trees
from calibrant._models.features.problem import CorrectionProblem, LearnerResult
from calibrant._tuning import FeatureModel
from calibrant._utils import limits
from calibrant._utils.seeds import make_rng
from calibrant._utils.threads import get_thread_count

MIN_THREADED_SAMPLES = 20_000  # with fewer, LightGBM's threads cost more time than they save
_MAX_BOOSTING_ROUNDS, _EARLY_STOPPING_ROUNDS = 400, 20
_EARLY_STOPPING_TOLERANCE = 2e-5  # the smallest relative decrease in validation loss that counts as an improvement
_LEVEL_DROPOUT_RATE = 0.02  # fraction of the training samples whose level is replaced by the code for unseen levels

_LIGHTGBM_PARAMS = {
    "objective": "binary",
    "metric": "binary_logloss",
    "deterministic": True,
    "force_col_wise": True,
    "feature_pre_filter": False,
    "min_data_in_bin": 1,
    "max_cat_to_onehot": limits.MAX_GROUPS + 2,  # every categorical split is one level against all others
    "min_data_per_group": 1,
    "max_delta_step": 10,  # a confident wrong prediction has a large gradient and almost no curvature
    "verbose": -1,
}


def get_tree_params() -> list[dict[str, object]]:
    """Return the LightGBM parameters of the two learners.

    Deep trees with random thresholds fit smooth interactions, and shallow greedy trees fit discontinuities.
    """
    shared = {"learning_rate": FeatureModel.LEARNING_RATE, "lambda_l2": FeatureModel.LEAF_PENALTY}
    shared["min_data_in_leaf"] = FeatureModel.MIN_LEAF_SAMPLES
    shallow = {"num_leaves": FeatureModel.SHALLOW_LEAVES, "feature_fraction": FeatureModel.SHALLOW_FEATURE_FRACTION}
    return [{"extra_trees": True, "num_leaves": MAX_LEAVES, **shared}, {**shallow, **shared}]


def _get_common_params(problem: CorrectionProblem) -> dict[str, object]:
    return _LIGHTGBM_PARAMS | {"num_threads": get_thread_count() if len(problem.y) >= MIN_THREADED_SAMPLES else 1}


def parse_lightgbm_model(model_text: str, problem: CorrectionProblem) -> Forest:
    """Convert the output of `Booster.model_to_string` to a `Forest` on the features of `problem`."""
    splits: list[list[int]] = []  # feature, threshold and number of leaves in the left subtree, in preorder
    tree_sizes: list[int] = []
    leaf_values: list[float] = []

    def append_subtree(tree: Mapping[str, list[str]], node: int) -> int:
        """Append the splits and leaves under `node`, and return the number of leaves."""
        if node < 0:  # LightGBM encodes leaf i as ~i
            leaf_values.append(float(tree["leaf_value"][~node]))
            return 1
        feature = int(tree["split_feature"][node])
        threshold = int(min(float(tree["threshold"][node]), 1e4))
        left, right = int(tree["left_child"][node]), int(tree["right_child"][node])
        if not problem.binnings[feature].is_ordered:
            # The threshold indexes a bit set of 32-bit words. Its one level goes left in LightGBM, but right here.
            start, stop = map(int, tree["cat_boundaries"][threshold : threshold + 2])
            threshold = 32 * (stop - start - 1) + int(tree["cat_threshold"][stop - 1]).bit_length() - 1
            left, right = right, left
        splits.append(split := [feature, threshold, 0])
        split[2] = append_subtree(tree, left)
        return split[2] + append_subtree(tree, right)

    for tree_text in model_text.partition("end of trees")[0].split("\nTree=")[1:]:
        tree = {name: values.split() for name, values in re.findall(r"^(\w+)=(.*)$", tree_text, re.MULTILINE)}
        if tree["num_leaves"] != ["1"]:
            tree_sizes.append(append_subtree(tree, 0))
    is_ordered = tuple(binning.is_ordered for binning in problem.binnings)
    n_codes = tuple(binning.n_codes for binning in problem.binnings)
    features, thresholds, left_sizes = np.array(splits, np.int64).reshape(-1, 3).T.copy()
    sizes = np.array(tree_sizes, np.int64)
    return Forest(is_ordered, n_codes, sizes, features, thresholds, left_sizes, np.array(leaf_values))


def build_lightgbm_dataset(problem: CorrectionProblem) -> Any:
    """Return `problem` as a constructed `lightgbm.Dataset`, which both learners share."""
    import lightgbm

    categorical = [index for index, binning in enumerate(problem.binnings) if not binning.is_ordered]
    codes, rng = problem.codes.T.astype(np.float32), make_rng(problem.seed, "features")
    # Without dropout, an unseen level would inherit the leaf of whichever rare level no split has isolated.
    for index in categorical:
        codes[rng.random(len(codes)) < _LEVEL_DROPOUT_RATE, index] = 0
    weight = None if (problem.weights == 1).all() else problem.weights
    params = _get_common_params(problem)
    return lightgbm.Dataset(
        codes, problem.y, weight=weight, init_score=problem.offset, categorical_feature=categorical, params=params
    ).construct()


def _create_boosters(problem: CorrectionProblem, dataset: Any, tree_params: Mapping[str, object]) -> list[Any]:
    """Return an untrained booster for each validation fold.

    Train them in the calling thread, because LightGBM's verbosity setting is thread-local.
    """
    import lightgbm

    boosters = []
    for fold in problem.validation_folds:
        seed = int(make_rng(problem.seed, "features", fold).integers(2**31))
        training = dataset.subset(np.flatnonzero(problem.folds != fold))
        validation = dataset.subset(np.flatnonzero(problem.folds == fold))
        params = {**_get_common_params(problem), **tree_params, "seed": seed}
        boosters.append(lightgbm.Booster(params, training).add_valid(validation, "validation"))
    return boosters


def fit_trees(problem: CorrectionProblem, dataset: Any, tree_params: Mapping[str, object]) -> LearnerResult[Forest]:
    """Fit boosted trees, with early stopping on the pooled validation loss.

    Args:
        problem: The training data and folds.
        dataset: `build_lightgbm_dataset(problem)`.
        tree_params: An element of `get_tree_params()`.
    """
    boosters = _create_boosters(problem, dataset, tree_params)
    fold_indices = [np.flatnonzero(problem.folds == fold) for fold in problem.validation_folds]
    fold_weights = np.array([problem.weights[indices].sum() for indices in fold_indices])

    def compute_validation_loss() -> float:
        return float(np.average([booster.eval_valid()[0][2] for booster in boosters], weights=fold_weights))

    best_loss, best_round = compute_validation_loss(), 0
    for n_rounds in range(1, _MAX_BOOSTING_ROUNDS + 1):
        for booster in boosters:
            booster.update()
        if (loss := compute_validation_loss()) < best_loss - _EARLY_STOPPING_TOLERANCE * best_loss:
            best_loss, best_round = loss, n_rounds
        if n_rounds - best_round >= _EARLY_STOPPING_ROUNDS:
            break

    forests, oof_corrections = [], np.zeros(len(problem.y))
    for booster, indices in zip(boosters, fold_indices, strict=True):
        # LightGBM would interpret 0 rounds as all rounds.
        forests.append(parse_lightgbm_model(booster.model_to_string(best_round) if best_round else "", problem))
        codes = problem.codes[:, indices]
        oof_corrections[indices] = sum_trees(codes[0], list(codes[1:]), forests[-1])
    return LearnerResult(Forest.concatenate(forests).scale(1 / len(forests)), oof_corrections)
