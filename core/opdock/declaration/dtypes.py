"""Dtypes, which opdock names by TensorFlow's strings so that they hash, pickle and print."""

from typing import Any

FLOATS = ("float16", "bfloat16", "float32", "float64")
"""The four real floating-point dtypes, which `T` may be unless an op declares otherwise."""
COMPLEX = ("complex64", "complex128")
KNOWN = frozenset(
    {*FLOATS, *COMPLEX, "bool", "string", "resource", "variant"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (2, 4, 8, 16, 32, 64)}
    | {"qint8", "qint16", "qint32", "quint8", "quint16"}
    | {"float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz"}
    | {"float8_e5m2fnuz", "float4_e2m1fn"}
)


def dtype_name(dtype: Any) -> str:
    """The name of a TensorFlow dtype, a numpy dtype or scalar type, or a name."""
    if getattr(dtype, "kind", None) in ("O", "S", "U", "T"):
        return "string"
    name = getattr(dtype, "name", None) or getattr(dtype, "__name__", dtype)
    if not isinstance(name, str) or name not in KNOWN:
        raise ValueError("Input should be a dtype, such as 'float32' or tf.int64")
    return name
