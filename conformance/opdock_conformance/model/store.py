"""Hands a node's call from the worker that planned the run to the one that judges it."""

import hashlib
import pickle
from pathlib import Path

from opdock.extend.models import NodeCall
from opdock_conformance.options import ModelOptions


def save(model: ModelOptions, call: NodeCall) -> None:
    _file(model, call.node).write_bytes(pickle.dumps(call))


def load(model: ModelOptions, node: str) -> NodeCall:
    call: NodeCall = pickle.loads(_file(model, node).read_bytes())
    return call


def _file(model: ModelOptions, node: str) -> Path:
    return Path(model.scratch, hashlib.sha256(node.encode()).hexdigest())
