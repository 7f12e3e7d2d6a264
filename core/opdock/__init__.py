"""A registry of TensorFlow ops. Importing it does not import TensorFlow."""

from opdock import ops
from opdock.attrs import Attr, TypeAttr
from opdock.bridge import install
from opdock.builder import Build, Call, Op
from opdock.dtypes import FLOATS
from opdock.errors import (
    NoKernelError,
    NotReadyError,
    OpdockError,
    PlacementError,
    PluginError,
    SchemaError,
    UnknownOpError,
)
from opdock.hooks import hookimpl
from opdock.inst import Input, Inst, wrap
from opdock.kernel import NATIVE_PRIORITY, PORTABLE_PRIORITY, Backend, Kernel, Tolerance
from opdock.models.api import inspect, port
from opdock.models.report import Finding, ModelError, ModelReport, UnportableError
from opdock.models.specs import ModelFormat, Repair, WrongGradient
from opdock.plugins import installed_plugins
from opdock.registry import Registry, default_registry
from opdock.runtime.xla import compiled, without_xla, xla_allowed
from opdock.schema import Arg, Schema
from opdock.specs import Array, Check, Draft, ExpectedFailure, OpSpec, Scenario, Step, Trial
from opdock.tensors import (
    Count,
    DType,
    Edges,
    Opaque,
    Resource,
    Sampled,
    Shape,
    Size,
    Tensor,
    TensorLike,
    TensorList,
    Tensors,
    Within,
)
from opdock.validation import Invocation

__all__ = [
    "FLOATS",
    "NATIVE_PRIORITY",
    "PORTABLE_PRIORITY",
    "Arg",
    "Array",
    "Attr",
    "Backend",
    "Build",
    "Call",
    "Check",
    "Count",
    "DType",
    "Draft",
    "Edges",
    "ExpectedFailure",
    "Finding",
    "Input",
    "Inst",
    "Invocation",
    "Kernel",
    "ModelError",
    "ModelFormat",
    "ModelReport",
    "NoKernelError",
    "NotReadyError",
    "Op",
    "OpSpec",
    "Opaque",
    "OpdockError",
    "PlacementError",
    "PluginError",
    "Registry",
    "Repair",
    "Resource",
    "Sampled",
    "Scenario",
    "Schema",
    "SchemaError",
    "Shape",
    "Size",
    "Step",
    "Tensor",
    "TensorLike",
    "TensorList",
    "Tensors",
    "Tolerance",
    "Trial",
    "TypeAttr",
    "UnknownOpError",
    "UnportableError",
    "Within",
    "WrongGradient",
    "compiled",
    "default_registry",
    "hookimpl",
    "inspect",
    "install",
    "installed_plugins",
    "ops",
    "port",
    "without_xla",
    "wrap",
    "xla_allowed",
]
