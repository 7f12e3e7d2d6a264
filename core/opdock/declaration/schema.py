"""An op's declaration, gathered into one object that the rest of opdock reads."""

import collections
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo

from opdock.declaration import dtypes
from opdock.declaration.attrs import Attr, TypeAttr
from opdock.declaration.naming import INST_NAMES, free_name
from opdock.declaration.shapes import Signature
from opdock.declaration.tensors import (
    Count,
    DType,
    Opaque,
    Resource,
    Sampled,
    Shape,
    Size,
    Tensors,
    Within,
)
from opdock.errors import PluginError, SchemaError, did_you_mean

if TYPE_CHECKING:
    from opdock.declaration.invocation import Invocation

M = TypeVar("M")
Rule = Callable[["Invocation"], None]
DerivedSizes = Callable[[Mapping[str, Any]], Mapping[str, int]]


@dataclass(frozen=True)
class Arg:
    """One input or output, with its markers."""

    name: str
    doc: str
    dtype: str
    """A dtype, or the name of the attribute that holds it."""
    shapes: tuple[Shape, ...]
    count: Count | None
    resource: Resource | None
    size: Size | None
    within: Within | None
    sampled: Sampled | None
    opaque: Opaque | None

    @classmethod
    def from_field(cls, name: str, field: FieldInfo) -> "Arg":
        def first(kind: type[M]) -> M | None:
            return next((m for m in field.metadata if isinstance(m, kind)), None)

        shapes = tuple(marker for marker in field.metadata if isinstance(marker, Shape))
        return cls(
            name=name,
            doc=first(str) or "",
            dtype=(first(DType) or DType("T")).name,
            shapes=shapes or ((Shape(""),) if first(Size) else ()),
            count=first(Count),
            resource=first(Resource),
            size=first(Size),
            within=first(Within),
            sampled=first(Sampled),
            opaque=first(Opaque),
        )

    @property
    def is_mixed_list(self) -> bool:
        """True for TensorFlow's `list(type)`, where one attribute gives every element's dtype."""
        return self.count is not None and self.count.name == self.dtype

    def is_opaque(self, attrs: Mapping[str, Any]) -> bool:
        return self.opaque is not None and self.opaque.holds(attrs)

    def signature(self, attrs: Mapping[str, Any]) -> Signature | None:
        """The shape that holds with these attributes, or None if any shape fits."""
        if self.is_opaque(attrs):
            return None
        return next((shape.signature for shape in self.shapes if shape.holds(attrs)), None)

    def elements(self, value: Any) -> list[Any]:
        """This argument's value as a list, whether it is a list of tensors or one tensor."""
        return list(value) if self.count else [value]

    def map(self, fn: Callable[[Any], Any], value: Any) -> Any:
        """Apply `fn` to each tensor of this argument's value."""
        return [fn(element) for element in value] if self.count else fn(value)

    def labelled(self, value: Any) -> Iterator[tuple[str, Any]]:
        """Each tensor of this argument's value, with its name in messages, such as `weights[2]`."""
        for index, element in enumerate(self.elements(value)):
            yield (f"{self.name}[{index}]" if self.count else self.name), element


class Schema:
    """An op's declaration. `attrs`, `inputs` and `outputs` are its pydantic models."""

    def __init__(
        self,
        name: str,
        doc: str,
        attributes: Sequence[Attr[Any]],
        inputs: type[Tensors],
        outputs: type[Tensors],
        rules: Sequence[Rule],
        sizes: DerivedSizes | None,
    ) -> None:
        self.name = name
        self.doc = inspect.cleandoc(doc)
        self.inputs, self.outputs = inputs, outputs
        self.input_args = {n: Arg.from_field(n, f) for n, f in inputs.model_fields.items()}
        self.output_args = {n: Arg.from_field(n, f) for n, f in outputs.model_fields.items()}
        self.attributes = {attr.name: attr for attr in attributes}
        self.rules, self.sizes = tuple(rules), sizes

        args = [*self.input_args.values(), *self.output_args.values()]
        if "T" not in self.attributes and any(arg.dtype == "T" for arg in args):
            self.attributes["T"] = TypeAttr(*dtypes.FLOATS)
            self.attributes["T"].name = "T"
        self.inferred = frozenset(
            {arg.dtype for arg in self.input_args.values() if arg.dtype in self.attributes}
            | {arg.count.name for arg in self.input_args.values() if arg.count}
        )
        """The attributes that inputs imply. Kernels do not receive them."""
        for arg in args:
            self._check_references(arg)

    def __repr__(self) -> str:
        return f"<Schema of {self.name}>"

    @functools.cached_property
    def attrs(self) -> type[BaseModel]:
        """The model of the attributes that a kernel receives."""
        fields: dict[str, Any] = {
            # By alias, since TensorFlow has attributes called `copy`, `schema` and `json`.
            free_name(name, _MODEL_NAMES): (
                attr.field_type,
                Field(attr.default, alias=name, description=attr.doc),
            )
            for name, attr in self.attributes.items()
            if name not in self.inferred
        }
        config = ConfigDict(
            frozen=True,
            strict=True,
            extra="forbid",
            arbitrary_types_allowed=True,
            protected_namespaces=(),
        )
        return create_model(f"{self.name}Attrs", __config__=config, **fields)

    @functools.cached_property
    def result_type(self) -> Any:
        """The named tuple that `call` returns."""
        name = self.name.replace(">", "")  # An op of an add-on is named as Addons>GatherTree is.
        return collections.namedtuple(f"{name}Outputs", self.output_args)

    @functools.cached_property
    def edge_names(self) -> tuple[list[str], list[str]]:
        """What an Inst calls each input and each output. Outputs win a clash."""
        outputs = [free_name(name, INST_NAMES) for name in self.output_args]
        return [free_name(name, {*INST_NAMES, *outputs}) for name in self.input_args], outputs

    @property
    def dtypes(self) -> tuple[str, ...]:
        """The values of T. Empty if the op has no T, or takes any dtype."""
        attr = self.attributes.get("T")
        return attr.allowed if isinstance(attr, TypeAttr) else ()

    @property
    def changed_inputs(self) -> tuple[str, ...]:
        return tuple(n for n, a in self.input_args.items() if a.resource and a.resource.changed)

    @property
    def kernel_keywords(self) -> list[str]:
        attrs = [free_name(name) for name in self.attributes if name not in self.inferred]
        return [*self.input_args, *attrs]

    def complete(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        """`attrs` with the defaults of those not inferred."""
        given = {name: value for name, value in attrs.items() if name not in self.inferred}
        try:
            model = self.attrs.model_validate(given)
        except ValidationError as error:
            raise self._refusal("attribute", error, list(self.attributes)) from None
        fields = self.attrs.model_fields
        return {**attrs, **{str(fields[name].alias): value for name, value in model}}

    def check_input_names(self, inputs: Mapping[str, Any]) -> None:
        """Raise `SchemaError` if an input is missing or unknown."""
        if inputs.keys() != self.input_args.keys():
            try:
                self.inputs.model_validate(dict.fromkeys(inputs, ()))
            except ValidationError as error:
                raise self._refusal("input", error, list(self.input_args)) from None

    def structure(self, returned: Any) -> Any:
        """What a kernel or a reference returned, as the named tuple of the outputs."""
        count = len(self.output_args)
        values = returned
        if count == 0:
            values = ()
        elif count == 1:
            values = (returned,)
        if not isinstance(values, tuple | list) or len(values) != count:
            got = len(values) if isinstance(values, tuple | list) else type(values).__name__
            raise PluginError(
                f"{self.name}: expected the {count} outputs {', '.join(self.output_args)} "
                f"from its kernel, got {got}"
            )
        return self.result_type._make(
            tuple(value) if arg.count else value
            for arg, value in zip(self.output_args.values(), values, strict=True)
        )

    def _refusal(self, kind: str, error: ValidationError, known: list[str]) -> SchemaError:
        problems = []
        for detail in sorted(error.errors(), key=lambda detail: detail["type"] == "missing"):
            name = str(detail["loc"][0])
            if detail["type"] == "missing":
                problems.append(f"{kind} {name} is missing")
            elif detail["type"] == "extra_forbidden":
                problems.append(f"there is no {kind} {name}{did_you_mean(name, known)}")
            else:
                problems.append(f"{kind} {name} is {detail['input']!r:.200}: {detail['msg']}")
        expected = ", ".join(known) or "none"
        return SchemaError(f"{self.name}: {'; '.join(problems)} (its {kind}s: {expected})")

    def _check_references(self, arg: Arg) -> None:
        """Raise unless every attribute that the argument's markers name exists."""
        named = [name for shape in arg.shapes for name in shape.when]
        if arg.opaque:
            named += arg.opaque.when
        if arg.dtype not in dtypes.KNOWN:
            named.append(arg.dtype)
        if arg.count:
            named.append(arg.count.name)
        for name in named:
            if name not in self.attributes and name not in self.inferred:
                raise PluginError(f"{self.name}: {arg.name} refers to {name!r}, not an attribute")


_MODEL_NAMES = frozenset(dir(BaseModel))
