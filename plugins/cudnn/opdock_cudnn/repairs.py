"""What `port` fixes in an old cuDNN graph besides its nodes."""

from collections.abc import Iterator
from typing import Any

_SAVEABLES = "saveable_objects"


def drop_stale_saveables(meta_graph: Any) -> Iterator[str]:
    """Drop the saveables that tf.contrib listed in a collection, although they are no nodes.

    Nothing is lost: the saver that is in the graph already has the nodes that convert the buffer.
    """
    if _SAVEABLES not in meta_graph.collection_def:
        return
    entries = meta_graph.collection_def[_SAVEABLES].node_list.value
    nodes = {node.name for node in meta_graph.graph_def.node}
    stale = [entry for entry in entries if entry.partition(":")[0] not in nodes]
    for entry in stale:
        entries.remove(entry)
        yield f"dropped {entry}, which is no node, from the collection {_SAVEABLES}"
    if stale and not entries:
        del meta_graph.collection_def[_SAVEABLES]
