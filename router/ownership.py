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
        # A node that was given no name goes by the one that the router has for its checkpoint.
        *(model for model in given if model.source == node.source and not node.is_named),
        *(model for model in given if node.weights and model.weights == node.weights),
    )
    return next(iter(claims), None)
