"""Ops on resource variables. A reference changes its first input in place."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opdock import Array
from opdock.testing import (
    ANY,
    EXACT,
    IDENTICAL,
    WIDE,
    Accumulates,
    Domain,
    Draw,
    Sample,
    Samples,
    Ulps,
    between,
)
from opdock_standard import indexing
from opdock_standard.family import Family
from opdock_standard.indexing import expect_shape, scatter_nd
from opdock_standard.ops import gather_scatter
from opdock_standard.ops.gather_scatter import gathers, nd_gathers, nd_scatters, slice_updates

family = Family("Variables", effort=0.5)


def whole_variables(draw: Draw) -> Sample:
    """A variable of rank 0 to 6, and a value of the same shape if the op takes one."""
    shape = draw.shape()
    return {name: draw.array(name, shape, WIDE) for name in draw.inputs}


family.add(
    "ReadVariableOp",
    lambda resource: resource.copy(),
    whole_variables,
    IDENTICAL,
    # Its kernel is registered for every dtype, but no kernel can assign a variable of these.
    valid_types=lambda types: not types["dtype"].endswith("fnuz"),
)


@family.spec("AssignVariableOp", samples=whole_variables, compare=IDENTICAL)
def assign(resource: Array, value: Array, *, validate_shape: bool) -> None:
    if resource.shape != value.shape and not validate_shape:
        raise NotImplementedError("the op may change a variable's shape, which a reference cannot")
    expect_shape("value", value, resource.shape)
    resource[...] = value


@family.spec("AssignAddVariableOp", samples=whole_variables, compare=IDENTICAL)
def assign_add(resource: Array, value: Array) -> None:
    expect_shape("value", value, resource.shape)
    resource += value


@family.spec("AssignSubVariableOp", samples=whole_variables, compare=IDENTICAL)
def assign_sub(resource: Array, value: Array) -> None:
    expect_shape("value", value, resource.shape)
    resource -= value


@family.spec("ResourceStridedSliceAssign", samples=slice_updates, compare=IDENTICAL)
def strided_slice_assign(ref: Array, value: Array, **arguments: Any) -> None:
    ref[indexing.strided_index(**arguments)] = value


# Gathering.


@family.spec("ResourceGather", samples=gathers, compare=IDENTICAL)
def resource_gather(resource: Array, indices: Array, *, batch_dims: int) -> Array:
    return gather_scatter.gather(resource, indices, batch_dims, batch_dims=batch_dims)


family.add("ResourceGatherNd", indexing.gather_nd, nd_gathers, IDENTICAL)


# Scattering.


def row_scatters(domain: Domain, most_repeats: int | None = None) -> Samples:
    """For ops that update rows of a variable. `most_repeats` limits how often one row comes."""

    def samples(draw: Draw) -> Sample:
        """Indices of rank 0 to 2 into the first axis, with an update for each or a scalar."""
        rows, inner, outer = draw.size(1), draw.shape(0, 3), draw.shape(0, 2)
        # The rounding errors of one repeated term add up faster than `Accumulates` allows.
        is_scalar = draw.boolean(0.15) and math.prod(outer) <= 16 * rows
        if most_repeats is None:
            indices = draw.indices("indices", outer, rows)
        else:
            rows += math.prod(outer) // most_repeats
            slots = draw.indices("indices", outer, rows * most_repeats, unique=True)
            indices = slots // most_repeats
        return {
            "resource": draw.array("resource", [rows, *inner], domain),
            "indices": indices,
            "updates": draw.array("updates", [] if is_scalar else outer + inner, domain),
        }

    return samples


def divisions(draw: Draw) -> Sample:
    """Indices of rank 0 to 2 that come at most twice, and divisors other than zero."""
    # The lowest integer is left out, since dividing it by -1 overflows.
    domain = between(-127, 127) if "int" in draw.dtype else ANY
    if "complex" in draw.dtype:  # Libraries disagree on a quotient by an infinite complex number.
        domain = domain.finite()
    return row_scatters(domain.nonzero(), most_repeats=2)(draw)


def updating_rows(combine: np.ufunc | None) -> Callable[[Array, Array, Array], None]:
    """The reference of an op that combines its updates into rows, or with None assigns them."""

    def update(resource: Array, indices: Array, updates: Array) -> None:
        if updates.ndim == 0:
            updates = np.broadcast_to(updates, indices.shape + resource.shape[1:])
        resource[...] = scatter_nd(combine, resource, indices[..., None], updates)

    return update


def updating_slices(combine: np.ufunc | None) -> Callable[[Array, Array, Array], None]:
    """As `updating_rows`, for indices whose last axis holds coordinates."""

    def update(ref: Array, indices: Array, updates: Array) -> None:
        ref[...] = scatter_nd(combine, ref, indices, updates)

    return update


def scatter_div(resource: Array, indices: Array, updates: Array) -> None:
    """Integers are divided as `Div` divides them, towards zero."""
    if resource.dtype.kind not in "iu":
        updating_rows(np.divide)(resource, indices, updates)
        return
    signs, sizes = np.sign(resource), np.abs(resource)
    updating_rows(np.multiply)(signs, indices, np.sign(updates))
    updating_rows(np.floor_divide)(sizes, indices, np.abs(updates))
    resource[...] = signs * sizes


def _sum_of_sizes(add: Callable[..., None], variable: Array, indices: Array, updates: Array) -> Any:
    add(variable, indices, updates)
    return variable


def _subtracts(updating: Callable[[np.ufunc], Callable[..., None]]) -> Accumulates:
    return Accumulates(4, scale=functools.partial(_sum_of_sizes, updating(np.add)))


WITHOUT_NAN = WIDE.finite()
"""Nothing specifies the maximum of a NaN here."""

family.add("ResourceScatterUpdate", updating_rows(None), row_scatters(WIDE, 1), IDENTICAL)
family.add("ResourceScatterAdd", updating_rows(np.add), row_scatters(ANY), Accumulates())
family.add(
    "ResourceScatterSub", updating_rows(np.subtract), row_scatters(ANY), _subtracts(updating_rows)
)
family.add("ResourceScatterMul", updating_rows(np.multiply), row_scatters(ANY, 2), Ulps(4))
family.add("ResourceScatterDiv", scatter_div, divisions, Ulps(6))
family.add("ResourceScatterMax", updating_rows(np.maximum), row_scatters(WITHOUT_NAN), EXACT)
family.add("ResourceScatterMin", updating_rows(np.minimum), row_scatters(WITHOUT_NAN), EXACT)
family.add("ResourceScatterNdUpdate", updating_slices(None), nd_scatters(WIDE, True), IDENTICAL)
family.add("ResourceScatterNdAdd", updating_slices(np.add), nd_scatters(ANY), Accumulates())
family.add(
    "ResourceScatterNdSub",
    updating_slices(np.subtract),
    nd_scatters(ANY),
    _subtracts(updating_slices),
    valid_types=lambda types: types["T"] != "bool",
)
