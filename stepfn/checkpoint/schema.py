"""The fields that a manifest must have, and their types."""

from typing import Any

# `[x]` is a list of x, `{str: x}` a dict of x under any keys, and another dict lists its fields.
_PIECE = {"file": str, "start": [int], "shape": [int]}
_FIELDS = {
    "files": {str: {"bytes": int, "sha256": str}},
    "leaves": {str: {"dtype": str, "shape": [int], "pieces": [_PIECE]}},
    "info": list,
}
_OPTIONAL = {"frozen": {str: str}, "unmoved": [str]}


def check(manifest: dict[str, Any]) -> None:
    """Raise `ValueError` for the first field that is missing or wrong."""
    marks = {"managed": bool, "best": bool} if "managed" in manifest else {}
    optional = {name: kind for name, kind in _OPTIONAL.items() if name in manifest}
    _check_type(manifest, {**_FIELDS, **marks, **optional}, "")
    if not manifest["info"]:
        raise ValueError("its field info is empty")
    for name, leaf in manifest["leaves"].items():
        for piece in leaf["pieces"]:
            if piece["file"] not in manifest["files"]:
                raise ValueError(f"a piece of {name!r} is in a file that it does not list")
            if not len(piece["start"]) == len(piece["shape"]) == len(leaf["shape"]):
                raise ValueError(f"a piece of {name!r} has the wrong number of dimensions")


def _check_type(value: Any, schema: Any, field: str) -> None:
    kind: Any = schema if isinstance(schema, type) else type(schema)
    if type(value) is not kind or (kind is int and value < 0):
        raise ValueError(f"its field {field.lstrip('.')} is missing or not a valid {kind.__name__}")
    if isinstance(schema, list):
        for item in value:
            _check_type(item, schema[0], f"{field}[]")
    elif isinstance(schema, dict):
        fields = dict.fromkeys(value, schema[str]) if str in schema else schema
        for key, inner in fields.items():
            _check_type(value.get(key), inner, f"{field}.{key}")
