"""`ExportSpec`, the complete prediction function of a calibrator in traceable operations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant._maps.features import FeatureBinning, FeatureCorrectionMap
from calibrant._maps.formulas import PerLabelMap
from calibrant._maps.input_spec import InputSpec, as_probabilities
from calibrant._maps.primitives import CalibrationMap, clip_probabilities, clip_to_unit, get_column, rescale_rows
from calibrant._utils.arrays import Array, Label


@dataclass(frozen=True, eq=False)
class ExportSpec:
    """Everything that an exporter needs from a fitted calibrator.

    Attributes:
        classes: The class labels, in the order of the score columns.
        output_order: For each output column, its index in `classes`.
        logits: Whether the scores are logits.
        input_spec: Provides the unit of the scores and the markers of missing values.
    """

    base_map: CalibrationMap
    feature_map: FeatureCorrectionMap | None
    classes: list[Label]
    output_order: list[int]
    logits: bool
    input_spec: InputSpec

    @property
    def is_multi_label(self) -> bool:
        return isinstance(self.base_map, PerLabelMap)

    @property
    def is_binary(self) -> bool:
        return len(self.classes) == 2 and not self.is_multi_label

    @property
    def binnings(self) -> tuple[FeatureBinning, ...]:
        """The encoding of each input feature."""
        return self.feature_map.binnings if self.feature_map else ()

    def prepare_scores(self, scores: Array, width: int) -> Array:
        """Convert `scores`, shape (n_samples, width), to the input of `calibrate`.

        Probabilities are clipped and normalized as in `check_scores`, but invalid values are not rejected.
        """
        if self.input_spec.unit:
            columns = [get_column(scores, index) for index in range(width)]
            scores = np.stack(as_probabilities(columns, self.input_spec.unit, not self.is_multi_label), axis=1)
        if not self.logits:
            scores = clip_to_unit(scores)
            if width > 1 and not self.is_multi_label:
                scores = rescale_rows(scores)
        if self.is_binary and self.logits and width == 2:
            return get_column(scores, 1) - get_column(scores, 0)
        return get_column(scores, width - 1) if self.is_binary else scores

    def calibrate(self, scores: Array, features: Sequence[Array]) -> Array:
        """Map `scores`, shape (n_samples,) if binary or (n_samples, n_classes), to probabilities of that shape."""
        probs = self.base_map(scores)
        return probs if self.feature_map is None else self.feature_map(probs, scores, features)

    def predict_proba(self, scores: Array, width: int, features: Sequence[Array]) -> Array:
        """Map `scores`, shape (n_samples, width), to probabilities, shape (n_samples, n_classes)."""
        probs = self.calibrate(self.prepare_scores(scores, width), features)
        probs = clip_probabilities(np.stack([1 - probs, probs], axis=1) if self.is_binary else probs)
        return reorder_columns(probs, self.output_order)


def reorder_columns(values: Array, order: list[int]) -> Array:
    """Return `values[:, order]` for a permutation `order`. The identity adds no operation to a traced graph."""
    return values if order == sorted(order) else np.take(values, np.array(order), axis=1)
