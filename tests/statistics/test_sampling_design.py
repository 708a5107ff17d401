import numpy as np
import pytest

from calibrant._data import CalibrationData
from calibrant._statistics.sampling import IMPUTED_EVENT, NO_EVENT, OBSERVED_EVENT, SamplingDesign


@pytest.mark.parametrize("index", [slice(1, None, 2), np.array([1, 3]), np.array([False, True, False, True])])
def test_take_with_any_index_type_selects_samples_and_keeps_serial_design_effect(index):
    design = SamplingDesign(4, weights=np.array([1.0, 2, 3, 4]), serial_design_effect=2.0).take(index)
    assert (design.n_samples, design.weights.tolist()) == (2, [2, 4])
    assert (design.cluster_keys, design.serial_design_effect) == (None, 2)
    assert design.effective_n == pytest.approx(36 / 20)


def test_concatenate_with_missing_arrays_fills_defaults():
    weights = np.array([0.5])
    censored = SamplingDesign(1, weights, freq_weights=weights, censoring_status=np.array([IMPUTED_EVENT]))
    design = SamplingDesign.concatenate([censored, SamplingDesign(2)], [np.array([1]), np.array([0, 1])])
    assert design.weights.tolist() == design.freq_weights.tolist() == [0.5, 1, 1]
    assert design.censoring_status.tolist() == [IMPUTED_EVENT, NO_EVENT, OBSERVED_EVENT]
    assert (design.n_samples, design.n_observations, design.dispersion) == (3, 2, None)


def test_calibration_data_with_mismatched_design_raises_value_error():
    with pytest.raises(ValueError, match="differ in length: 2, 2 and 3"):
        CalibrationData(np.array([0.2, 0.7]), np.array([0, 1]), SamplingDesign(3))
