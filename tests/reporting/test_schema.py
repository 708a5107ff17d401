"""The keys of a report's JSON, which are a public interface."""

import dataclasses
import datetime

import numpy as np
import pytest
from samples import make_binary, make_multiclass

import calibrant as cb
from calibrant._reporting.schema import to_jsonable

INTERVAL = "estimate low high"
ERROR = (
    "estimate low high vece pvalue metric notion confidence_level n n_classes effective_n direction enough_rows "
    "rows_needed ratio ratio_low ratio_high"
)
CURVE = "method predicted observed low high share"

# The ordered keys of every JSON object, by path. The elements of a list have the path of the list.
COMMON_KEYS = {
    "calibration_error": ERROR,
    "metrics": "mce_of_full_bins ece mce ece_if_calibrated ece_if_calibrated_high smooth_ece brier log_loss",
    "decomposition": "score miscalibration discrimination uncertainty within_bins",
    "performance": "n events auroc brier skill",
    **{f"performance/{key}": INTERVAL for key in ("auroc", "brier", "skill")},
    "recalibration": "brier brier_gain log_loss log_loss_gain",
    **{f"recalibration/{key}": INTERVAL for key in ("brier_gain", "log_loss_gain")},
    "reliability": CURVE,
}
BINARY_KEYS = COMMON_KEYS | {
    "clinical": "n events auroc brier skill observed_expected intercept slope certain_rows ici e50 e90 emax",
    **{f"clinical/{key}": INTERVAL for key in ("auroc", "brier", "skill", "observed_expected", "intercept", "slope")},
    **{f"clinical/{key}": INTERVAL for key in ("ici", "e50", "e90", "emax")},
    "net_benefit": "threshold model treat_all",
}
SUBGROUP_KEYS = {
    "grades": "grade n events stated observed low high pvalue",
    "groups": "name n predicted observed miscalibrated differs differs_pvalue events agreement error",
    "groups/agreement": "observed_expected intercept slope certain_rows",
    **{f"groups/agreement/{key}": INTERVAL for key in ("observed_expected", "intercept", "slope")},
    "groups/error": ERROR,
    "time": "periods stretches pvalue design_effect steady changes",
    **{f"time/{key}": "name n predicted observed start end gap error" for key in ("periods", "stretches")},
    **{f"time/{key}/gap": INTERVAL for key in ("periods", "stretches")},
    **{f"time/{key}/error": ERROR for key in ("periods", "stretches")},
    "features": "calibration_error pvalue segments other_rows recalibration",
    "features/calibration_error": f"{ERROR} needs_features features_pvalue plain",
    "features/segments": "description label n stated observed low high pvalue",
    "features/other_rows": ERROR,
    "features/recalibration": "brier brier_gain log_loss log_loss_gain",
    **{f"features/recalibration/{key}": INTERVAL for key in ("brier_gain", "log_loss_gain")},
}


def iter_object_keys(value, path=""):
    """Yield the path and the space-separated keys of every object in a JSON value."""
    if isinstance(value, list):
        for item in value:
            yield from iter_object_keys(item, path)
    elif isinstance(value, dict):
        yield path, " ".join(value)
        for key, item in value.items():
            yield from iter_object_keys(item, f"{path}/{key}".lstrip("/"))


def assert_json_keys(report, expected):
    assert set(iter_object_keys(report.to_dict())) == set(expected.items())


def test_report_json_binary_with_subgroups_has_expected_keys():
    rng, site = np.random.default_rng(0), np.arange(900) % 3
    probs = rng.choice([0.1, 0.2, 0.3], 900)
    y = rng.random(900) < probs + 0.5 * (site == 0)
    report = cb.report(probs, y, by=site, time=np.arange(900), features={"site": site})
    root_keys = (
        "n status verdict calibration_error metrics decomposition performance clinical grades recalibration groups "
        "time features reliability net_benefit notes"
    )
    assert_json_keys(report, {"": root_keys} | BINARY_KEYS | SUBGROUP_KEYS)


def test_report_json_multiclass_has_expected_keys():
    expected = COMMON_KEYS | {
        "": "n status verdict calibration_error top_label_error metrics decomposition performance recalibration "
        "worst_classes reliability class_curves notes",
        "top_label_error": ERROR,
        "worst_classes": "name n predicted observed miscalibrated error",
        "worst_classes/error": ERROR,
        "class_curves": "0 1 2",
        **{f"class_curves/{label}": CURVE for label in range(3)},
    }
    assert_json_keys(cb.report(*make_multiclass(600, 3)[:2]), expected)


def test_report_json_two_models_has_expected_keys():
    probs, y, true_probs = make_binary(600)
    model_keys = (
        "n status verdict calibration_error metrics decomposition performance clinical recalibration reliability "
        "net_benefit"
    )
    expected = BINARY_KEYS | {
        "": f"{model_keys} notes model models differences",
        "differences": "estimate low high first second measure better",
        "models": "a b",
        **{f"models/{name}": model_keys for name in "ab"},
        **{f"models/{name}/{path}": keys for name in "ab" for path, keys in BINARY_KEYS.items()},
    }
    assert_json_keys(cb.report({"a": probs, "b": true_probs}, y), expected)


def test_to_jsonable_converts_values_that_json_lacks():
    values = {1: np.array([np.nan, np.inf, -np.inf]), "day": datetime.date(2026, 1, 2), "n": np.int64(3)}
    assert to_jsonable(values) == {"1": [None, "Infinity", "-Infinity"], "day": "2026-01-02", "n": 3}


def test_to_jsonable_result_type_without_schema_raises():
    result_type = dataclasses.make_dataclass("NewResult", ["value"], module="calibrant._diagnostics")
    with pytest.raises(TypeError, match="NewResult has no JSON schema"):
        to_jsonable(result_type(1))
