import sys
from pathlib import Path

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

model, dialect, task = sys.argv[1:]


def read(path: Path) -> str:
    """Read a file."""
    return path.read_text()


def write(path: Path, text: str) -> str:
    """Write a file."""
    return f"{path.write_text(text)} characters"


if dialect == "messages":
    chat = ChatAnthropic(model=model, streaming=True)
else:
    chat = ChatOpenAI(model=model, streaming=True, use_responses_api=dialect == "responses")
agent = create_agent(chat, [read, write], system_prompt="Edit files as asked.")
print(agent.invoke({"messages": [("user", task)]})["messages"][-1].text)
