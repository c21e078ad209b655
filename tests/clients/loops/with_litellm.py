import json
import sys
from pathlib import Path

import litellm

model, dialect, task = sys.argv[1:]
litellm.suppress_debug_info = True
provider = {"chat": "openai", "responses": "openai/responses", "messages": "anthropic"}[dialect]
functions = {
    "read": lambda path: Path(path).read_text(),
    "write": lambda path, text: f"{Path(path).write_text(text)} characters",
}
fields = {"path": {"type": "string"}, "text": {"type": "string"}}
schema = {"type": "object", "properties": fields, "required": ["path"]}
tools = [{"type": "function", "function": {"name": f, "parameters": schema}} for f in functions]
messages = [
    {"role": "system", "content": "Edit files as asked."},
    {"role": "user", "content": task},
]

while True:
    chunks = list(litellm.completion(f"{provider}/{model}", messages, tools=tools, stream=True))
    reply = litellm.stream_chunk_builder(chunks).choices[0].message
    messages.append(reply)
    if not reply.tool_calls:
        break
    for call in reply.tool_calls:
        result = functions[call.function.name](**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
print(reply.content)
