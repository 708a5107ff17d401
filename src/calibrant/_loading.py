"""`load`, which restores an object from the file that its `save` method wrote."""

from typing import TYPE_CHECKING, Any, overload

from calibrant._calibration import CALIBRATOR_METHODS
from calibrant._calibration.fitted import get_calibrator_class
from calibrant._monitoring.monitor import Monitor
from calibrant._storage.document import is_database, read_document, wrap_decode_errors
from calibrant._storage.schema import Fields
from calibrant._streaming.accumulator import Accumulator
from calibrant._utils.atomic import PathLike

if TYPE_CHECKING:
    from calibrant._calibration.base import BaseCalibrator

type Loaded = BaseCalibrator | Accumulator | Monitor

_CLASSES_BY_KIND: dict[str, type[Accumulator | Monitor]] = {"accumulator": Accumulator, "monitor": Monitor}


def _resolve_calibrator_class(path: PathLike, content: Fields, kind: type[Loaded] | None) -> type[Loaded]:
    """Return the class of a saved calibrator.

    Loading never imports a class that a file names, so a user-defined subclass must be passed as `kind`.
    """
    method, subclass = content.get("method"), content.get("subclass")
    if subclass is None and method in CALIBRATOR_METHODS:
        return get_calibrator_class(method)
    if subclass is None:
        raise ValueError(f"{path} contains a calibrator of the unknown method {method!r}. Upgrade Calibrant.")
    if kind is None or kind.__name__ != subclass:
        raise ValueError(f"{path} was saved by the user-defined class {subclass!r}. Pass that class as kind.")
    return kind


@overload
def load(path: PathLike) -> Loaded: ...
@overload
def load[T: Loaded](path: PathLike, *, kind: type[T]) -> T: ...
def load(path: PathLike, *, kind: type[Any] | None = None) -> Loaded:
    """Load a calibrator, an accumulator or a monitor that was saved by this release or an earlier one.

    Args:
        path: The file that `save` wrote.
        kind: The expected class or a base class of it, such as `BaseCalibrator`. It is required for a user-defined
            subclass of a calibrator.

    Returns:
        The restored object. Loading executes no code from the file.

    Raises:
        ValueError: The file is damaged, is not from Calibrant, is from a newer release, or does not match `kind`.

    Examples:
        >>> import calibrant as cb, pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory) / "state.json"
        ...     cb.Accumulator().update([0.2, 0.9], [0, 1]).save(path)
        ...     cb.load(path, kind=cb.Accumulator)
        <Accumulator of 2 rows>
    """
    if kind is not None and not isinstance(kind, type):
        raise ValueError(f"kind must be a class, such as calibrant.Accumulator; got {kind!r}.")
    if is_database(path) and issubclass(Monitor, kind or Monitor):
        return Monitor.open_database(path)
    saved_kind, content = read_document(path)
    cls = _CLASSES_BY_KIND.get(saved_kind) or _resolve_calibrator_class(path, content, kind)
    if kind is not None and not issubclass(cls, kind):
        raise ValueError(f"{path} contains no {kind.__name__}; it is a saved {cls.__name__}.")
    with wrap_decode_errors(path):
        return cls.restore(content)
