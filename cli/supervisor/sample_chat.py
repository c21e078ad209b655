"""A first chat, to show a new fleet at work."""

import json
import shlex

import httpx
from prometheus_client.parser import text_string_to_metric_families

from ..flags import API_KEY_VARIABLE
from ..logs import LogRelay

_QUESTION = "In two sentences, what happens in a relay race?"
_PATH = "/v1/chat/completions"


async def show_sample_chat(
    http: httpx.AsyncClient, model: str, api_key: str | None, router_log: LogRelay
) -> None:
    body = {"model": model, "messages": [{"role": "user", "content": _QUESTION}]}
    options = {"stream": True, "temperature": 0, "max_tokens": 96}
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    with router_log.held():
        print(f"\n> {_QUESTION}")
        async with http.stream("POST", _PATH, json=body | options, headers=headers) as reply:
            if reply.is_error:
                print(f"The sample chat failed: {(await reply.aread()).decode()}", flush=True)
                return
            async for line in reply.aiter_lines():
                if line.startswith("data: {"):
                    for choice in json.loads(line.removeprefix("data: ")).get("choices", []):
                        print(choice["delta"].get("content") or "", end="", flush=True)
        print("\n", flush=True)
    if prefill := reply.headers.get("x-batonkv-prefill-node"):
        decode = reply.headers["x-batonkv-decode-node"]
        moved = _received((await http.get(f"{decode}/metrics")).text)
        print(f"{moved} moved from the prefill node ({prefill}) to the decode node ({decode}).")
    url = shlex.quote(str(http.base_url.join(_PATH)))
    key = f' -H "authorization: Bearer ${API_KEY_VARIABLE}"' if api_key else ""
    data = shlex.quote(json.dumps(body))
    print("Still serving; Ctrl-C stops. Try:\n")
    print(f"curl {url}{key} -H 'content-type: application/json' -d {data}\n", flush=True)


def _received(metrics: str) -> str:
    totals = {
        family.name: sum(s.value for s in family.samples if s.labels.get("direction") == "received")
        for family in text_string_to_metric_families(metrics)
    }
    blocks, size = totals["batonkv_kv_transfer_blocks"], totals["batonkv_kv_transfer_bytes"]
    return f"{blocks:.0f} KV blocks ({size / 2**20:.1f} MiB)"
