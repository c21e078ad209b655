import sys
from pathlib import Path

from pydantic import UUID4, BaseModel
from pydantic_ai import Agent

model, dialect, task = sys.argv[1:]
provider = "anthropic" if dialect == "messages" else f"openai-{dialect}"


class Report(BaseModel):
    summary: str
    ticket: UUID4 | None = None
    lines: set[int] = set()
    digest: bytes = b""


# With an output type, every turn requires a call, so these schemas are all enforced.
agent = Agent(f"{provider}:{model}", instructions="Edit files as asked.", output_type=Report)


@agent.tool_plain
def read(path: Path) -> str:
    """Read a file."""
    return path.read_text()


@agent.tool_plain
def write(path: Path, text: str) -> str:
    """Write a file."""
    return f"{path.write_text(text)} characters"


print(agent.run_sync(task).output.summary)
