"""The registry of dataclasses that can be saved.

Each class declares its tag and keys with `saved_as`, so renaming a class or an attribute does not change the format.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

type Fields = dict[str, Any]  # A JSON object whose values may also be NumPy arrays and registered objects.

_CLASSES_BY_TAG: dict[str, type] = {}
_SCHEMAS: dict[type, tuple[str, dict[str, str]]] = {}  # Each class's tag, and its attribute names by saved key.


def saved_as[T](tag: str, *names: str, **renamed: str) -> Callable[[type[T]], type[T]]:
    """Return a decorator that registers a dataclass for `to_fields` and `from_fields`. Every field must be listed.

    Args:
        tag: The unique name of the class in saved files.
        *names: Fields whose saved key is their attribute name.
        **renamed: Other fields, as `saved_key="attribute_name"`.
    """

    def register_class(cls: type[T]) -> type[T]:
        attributes = dict(zip(names, names, strict=True)) | renamed
        assert dataclasses.is_dataclass(cls)
        if tag in _CLASSES_BY_TAG or set(attributes.values()) != {field.name for field in dataclasses.fields(cls)}:
            raise TypeError(f"{cls.__name__} needs a unique tag and a saved name for each field; got tag={tag!r}.")
        _CLASSES_BY_TAG[tag], _SCHEMAS[cls] = cls, (tag, attributes)
        return cls

    return register_class


def to_fields(value: object) -> object:
    """Recursively convert registered objects to tagged dicts, and tuples to lists. Other values are unchanged."""
    if type(value) in _SCHEMAS:
        tag, attributes = _SCHEMAS[type(value)]
        return {"tag": tag} | {key: to_fields(getattr(value, name)) for key, name in attributes.items()}
    return [to_fields(item) for item in value] if isinstance(value, tuple) else value


def from_fields(value: object) -> object:
    """Invert `to_fields`. Only registered classes are instantiated, and a missing key gets its field's default."""
    if isinstance(value, dict):
        cls = _CLASSES_BY_TAG[value["tag"]]
        _, attributes = _SCHEMAS[cls]
        return cls(**{name: from_fields(value[key]) for key, name in attributes.items() if key in value})
    return tuple(from_fields(item) for item in value) if isinstance(value, list) else value
