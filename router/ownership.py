"""Which model a node serves. A name decides, so that new weights can roll out under it."""

from collections.abc import Sequence

from ..protocol.cluster import ModelCard


def owner_of(
    node: ModelCard, given: Sequence[ModelCard], learned: Sequence[ModelCard]
) -> ModelCard | None:
    """Two models may share an alias, so one of the two names must be its bearer's first."""
    models = [*given, *learned]
    claims = (
        *(model for model in models if model.name == node.name),
        *(model for model in models if node.name in model.names or model.name in node.names),
        # A name that only the router or only the node was given is no disagreement.
        *(m for m in given if m.source == node.source and not (m.is_named and node.is_named)),
    )
    return next(iter(claims), None)
