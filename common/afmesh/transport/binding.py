"""Declares what the package's compiled libraries export."""

import ctypes
from pathlib import Path
from typing import Any


def structure(*groups: tuple[Any, str]) -> Any:
    """Each group is a type, and the names of the next fields, which have it."""
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})


def load(file: str, **signatures: list[Any]) -> ctypes.PyDLL:
    """A signature has the result, and the arguments after a first pointer."""
    library = ctypes.PyDLL(str(Path(__file__).with_name(file)))  # keeps the GIL: calls are shorter than retaking it
    for name, (result, *arguments) in signatures.items():
        call = getattr(library, f"afm_{name}")
        call.restype, call.argtypes = result, [ctypes.c_void_p, *arguments]
    return library
