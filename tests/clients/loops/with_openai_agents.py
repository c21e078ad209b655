import sys
from pathlib import Path

import agents
from openai.types.shared import Reasoning

model, dialect, task = sys.argv[1:]
agents.set_tracing_disabled(True)
agents.set_default_openai_api({"chat": "chat_completions", "responses": "responses"}[dialect])


@agents.function_tool
def read(path: str) -> str:
    """Read a file."""
    return Path(path).read_text()


@agents.function_tool
def write(path: str, text: str) -> str:
    """Write a file."""
    return f"{Path(path).write_text(text)} characters"


agent = agents.Agent(
    "editor",
    instructions="Edit files as asked.",
    model=agents.OpenAIProvider().get_model(model),
    model_settings=agents.ModelSettings(verbosity="low", reasoning=Reasoning(effort="low")),
    tools=[read, write],
)
print(agents.Runner.run_sync(agent, task).final_output)
