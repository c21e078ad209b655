"""Real agents, each alone with our API in a network of its own. The model's part is scripted.

The task is to read a file, to edit it, and to report: three turns.
"""

import json
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from batonkv.checkpoint.files import find_model
from support import loopback
from support.clients import PATH, npm_program, python_with
from support.fleet import cached_tokens, serve
from support.models import REAL_MODEL, save_tiny_model
from support.programs import unavailable
from support.real_templates import trl_template
from support.scripted import MODEL_NAME, ScriptedApi
from support.shapes import assert_recorded

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

CONTEXT = 131072
TASK, FOLLOW_UP = "Make the heron fly, in birds.txt.", "Does it still fly?"
BEFORE, AFTER = "The heron wades.\n", "The heron flies.\n"
DONE = "It is in the air."
TEMPLATES = ["qwen3", "gemma3"]  # the second is strict, and knows neither tools nor thoughts
MANUAL = (Path(__file__).parents[2] / "docs" / "agents.md").read_text().replace("coder", MODEL_NAME)
CODEX_CONFIG = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
""" + re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[0]
ENVIRONMENT = dict(re.findall(r"^export (\w+)=(.*)", MANUAL, re.MULTILINE)) | {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Random weights behind a real tokenizer, so that prompts have their real lengths."""
    sizes = {"vocab_size": 49152, "max_position_embeddings": CONTEXT}
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), **sizes)
    for file in find_model(REAL_MODEL, weights=False).glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)
    return folder


@pytest.fixture(scope="module")
def split(model):
    flags = "--prefill=1", "--decode=1", "--num-blocks=8192", "--threads=1"
    with serve(model, *flags) as fleet:
        yield fleet


@dataclass
class Session:
    api: ScriptedApi
    home: Path
    thinks: bool
    posts: list = field(default_factory=list)  # each one's path, body and status

    def __post_init__(self):
        self.file = self.home / "project" / "birds.txt"
        self.file.parent.mkdir()
        self.file.write_text(BEFORE)
        self._app, self.api.app = self.api.app, self

    def script(self, read, edit, report=None):
        """Each call is a tool's name and arguments. A turn waits for the one before to work."""

        thought = "<think>\nLet me see.\n</think>\n\n" * self.thinks

        def reply_to(prompt):
            step = report if self.file.read_text() == AFTER else edit if "wades" in prompt else read
            if step is None:
                return thought + DONE
            call = {"function": {"name": step[0], "arguments": step[1]}}
            return thought + self.api.tokenizer.formats.write_calls([call])

        self.api.answer(reply_to)

    def run(self, *command):
        if not loopback.can_isolate():
            unavailable("this user cannot make a network namespace")
        options = {
            "env": ENVIRONMENT | {"HOME": str(self.home), "PATH": PATH},
            "cwd": self.file.parent,
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
        }
        with loopback.isolated(command, **options) as (client, port), self.api.serving(port):
            said, log = client.communicate(timeout=120)
        assert [status for *_, status in self.posts if status != 200] == [], said + log
        assert (client.returncode, said.strip()) == (0, DONE), log + self.api.prompt[-3000:]
        assert self.file.read_text() == AFTER

    def cached_shares(self, fleet):
        """Of each prompt but the first, when real nodes compute them in their order."""
        prompts = [run.request.prompt for run in self.api.runs]
        replies = [fleet.complete(prompt, 1, cache_salt=str(self.home)) for prompt in prompts]
        shares = [cached_tokens(r) / len(p) for r, p in zip(replies, prompts, strict=True)]
        print("prompt tokens", list(map(len, prompts)), "cached", shares)
        return shares[1:]

    def check_shape(self, name):
        if self.thinks:  # the richer of the two histories
            assert_recorded(name, *self.posts[-1][:2])

    async def __call__(self, scope, receive, send):
        """The API, with its posts noted."""
        body = bytearray()

        async def received():
            message = await receive()
            body.extend(message.get("body", b""))
            return message

        async def sent(message):
            if "status" in message and scope["method"] == "POST":
                self.posts.append((scope["path"], json.loads(body), message["status"]))
            await send(message)

        await self._app(scope, received, sent)


@pytest.fixture(params=TEMPLATES)
def session(request, model, tmp_path):
    api = ScriptedApi(model, chat_template=trl_template(request.param), context_tokens=CONTEXT)
    return Session(api, tmp_path, thinks=request.param == "qwen3")


def test_codex_edits_a_file_and_its_later_turns_are_cached(session, split):
    (session.home / ".codex").mkdir()
    (session.home / ".codex" / "config.toml").write_text(CODEX_CONFIG)
    read = "exec_command", {"cmd": "cat birds.txt"}
    session.script(read, ("exec_command", {"cmd": "sed -i s/wades/flies/ birds.txt"}))
    codex = npm_program("codex"), "exec", "--skip-git-repo-check", "--sandbox=workspace-write"
    session.run(*codex, TASK)
    assert len(session.api.runs) == 3
    session.run(*codex, "resume", "--last", FOLLOW_UP)
    assert min(session.cached_shares(split)) >= 0.9
    session.check_shape("codex")


def test_claude_code_edits_a_file_and_its_later_turns_are_cached(session, split):
    path = {"file_path": str(session.file)}
    session.script(("Read", path), ("Edit", path | {"old_string": "wades", "new_string": "flies"}))
    claude = npm_program("claude"), "--permission-mode=acceptEdits", "--print"
    session.run(*claude, TASK)
    assert len(session.api.runs) == 3
    session.run(*claude, "--continue", FOLLOW_UP)
    assert min(session.cached_shares(split)) >= 0.9
    session.check_shape("claude-code")


@pytest.mark.parametrize(
    ("library", "dialect"),
    [
        (library, dialect)
        for library in ("openai-agents", "pydantic-ai", "langchain", "litellm")
        for dialect in ("chat", "responses", "messages")
        if (library, dialect) != ("openai-agents", "messages")
    ],
)
def test_a_librarys_tool_loop_edits_a_file(session, library, dialect):
    path = {"path": "birds.txt"}
    report = ("final_result", {"summary": DONE}) if library == "pydantic-ai" else None
    session.script(("read", path), ("write", path | {"text": AFTER}), report)
    loop = Path(__file__).parent / "loops" / f"with_{library.replace('-', '_')}.py"
    session.run(python_with(library), loop, MODEL_NAME, dialect, TASK)
    assert len(session.api.runs) == 3
    if session.thinks and dialect == "messages":
        assert session.api.prompt.count("assistant\n<think>\nLet me see.\n</think>") == 2
    session.check_shape(f"{library}-{dialect}")
