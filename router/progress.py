"""What a request has produced so far: all that another node needs to go on with it."""

from ..protocol.generation import FinishReason, Token


class Progress:
    def __init__(self, choices: int) -> None:
        self.outputs: dict[int, list[int]] = {choice: [] for choice in range(choices)}  # unfinished
        self.tokens = 0
        self.reason: FinishReason = "stop"  # the last choice's
        self.reasons: dict[int, FinishReason] = {}

    @property
    def done(self) -> bool:
        return not self.outputs

    def accept(self, tokens: list[Token]) -> list[Token]:
        """Keep each token that is the next of an unfinished choice, so that none is sent twice."""
        accepted = []
        for token in tokens:
            output = self.outputs.get(token.choice)
            if output is not None and token.position == len(output):
                output.append(token.id)
                accepted.append(token)
                if token.finish_reason:
                    self.finish(token.choice, token.finish_reason)
        self.tokens += len(accepted)
        return accepted

    def finish(self, choice: int, reason: FinishReason) -> None:
        self.outputs.pop(choice, None)
        self.reason = self.reasons[choice] = reason
