"""The error for input that has several interpretations, and the search for the flags that complete each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from calibrant._maps.input_spec import InputSpec

MAX_INTERPRETATIONS = 12

type SpecCheck = Callable[[InputSpec], None]  # Raises ValueError if the input cannot be read with the spec.


class Interpretation(NamedTuple):
    """One possible interpretation of an ambiguous input.

    Attributes:
        description: Explanation for the user. May be empty.
        changes: Values of the `InputSpec` fields that select this interpretation.
        blocking_reason: Why the input cannot be read even with `changes`; empty if it can.
    """

    description: str
    changes: Mapping[str, Any]
    blocking_reason: str = ""


class AmbiguousInputError(ValueError):
    """The input has several interpretations, or one that the user must confirm.

    Attributes:
        interpretations: The alternatives, which the command line prints as commands.
        row: Index of an ambiguous value within its batch, if the error concerns one value.
    """

    def __init__(self, message: str, interpretations: Sequence[Interpretation], row: int | None = None) -> None:
        super().__init__(message)
        self.interpretations = interpretations
        self.row = row


def _expand_interpretations(spec: InputSpec, error: AmbiguousInputError, check: SpecCheck) -> Iterator[Interpretation]:
    """Yield the interpretations of `error`, each combined recursively with those of any ambiguity that remains."""

    def expand_branch(outer: Interpretation) -> Iterator[Interpretation]:
        try:
            if not outer.blocking_reason:
                check(replace(spec, **outer.changes))
        except AmbiguousInputError as inner_error:
            for inner in _expand_interpretations(replace(spec, **outer.changes), inner_error, check):
                description = "; ".join(filter(None, [outer.description, inner.description]))
                yield Interpretation(description, {**outer.changes, **inner.changes}, inner.blocking_reason)
        except ValueError as failure:
            yield outer._replace(blocking_reason=str(failure))
        else:
            yield outer

    # Round-robin order keeps every branch represented when the caller truncates the sequence.
    branches = map(expand_branch, error.interpretations[:MAX_INTERPRETATIONS])
    return filter(None, chain.from_iterable(zip_longest(*branches)))


def resolve_interpretations(spec: InputSpec, error: AmbiguousInputError, check: SpecCheck) -> ValueError:
    """Complete the interpretations of `error` until each either passes `check` or has a blocking reason.

    Returns:
        The error to raise: an `AmbiguousInputError` with the completed interpretations, shortest first, or a
        `ValueError` with the blocking reason if several interpretations remain and all have the same one.
    """
    by_changes: dict[frozenset[tuple[str, Any]], Interpretation] = {}
    for interpretation in islice(_expand_interpretations(spec, error, check), MAX_INTERPRETATIONS):
        by_changes.setdefault(frozenset(interpretation.changes.items()), interpretation)
    completed = sorted(by_changes.values(), key=lambda interpretation: len(interpretation.changes))
    reasons = {interpretation.blocking_reason for interpretation in completed}
    if len(completed) > 1 and len(reasons) == 1 and completed[0].blocking_reason:
        return ValueError(completed[0].blocking_reason)
    return AmbiguousInputError(str(error), completed)
