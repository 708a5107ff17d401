"""Sequential monitoring of calibration, with a bounded probability of ever raising a false alarm.

The modules, in the order in which a batch passes through them:

- `monitor`: the public class, and the engine that holds its mutable state.
- `batch`: input validation.
- `state`: the immutable state, and the update that applies a batch to it.
- `store`, `counted_files`: deduplication, by sample id and by whole file respectively.
- `eprocess`: the sequential test. `evidence` computes and mixes its likelihood ratios, and `correlation` discounts
  them for correlation within a time step.
- `score_shift`: a separate test for a change in the distribution of the scores, which needs no labels.
- `status`, `plot`: output.
"""
