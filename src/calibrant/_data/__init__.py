"""Input validation. `validate_inputs` converts the caller's arguments to the `CalibrationData` that all analyses take.

Start with those two docstrings. The modules are:

- `validation`: `validate_inputs`, and the options that all public functions share.
- `dataset`: `CalibrationData`.
- `scores`, `columns`, `features`, `times`: validation of the predictions and of the other per-sample inputs.
- `outcomes`: the `Outcomes` interface and hard labels. `aggregated` and `censored` have its other implementations.
- `class_weights`: the variance adjustment for sample weights that depend on the class.
- `notions`, `distances`: the meaning of the `notion` and `metric` options.
"""

from calibrant._data.dataset import CalibrationData
from calibrant._data.outcomes import OutcomesLike
from calibrant._data.validation import RowOptions, add_row_options, validate_inputs

__all__ = ["CalibrationData", "OutcomesLike", "RowOptions", "add_row_options", "validate_inputs"]
