"""Which weights a name in `--lora-dir` means now."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

from msgspec.structs import replace

from ..checkpoint.adapter_folder import AdapterFolder
from ..common.errors import RequestError, StartupError
from ..protocol.generation import Request

_THREADS = 8


class AdapterResolver:
    def __init__(self, folder: AdapterFolder) -> None:
        self._folder = folder
        # Hashing a large file must hold up nothing but the requests that name it.
        self._threads = ThreadPoolExecutor(_THREADS, "adapters")
        self._turns = WeakValueDictionary[str, asyncio.Lock]()

    async def with_digest(self, request: Request) -> Request:
        name, loop = request.adapter_name, asyncio.get_running_loop()
        try:
            async with self._turns.setdefault(name, asyncio.Lock()):
                digest = await loop.run_in_executor(self._threads, self._folder.digest, name)
        except StartupError as error:
            problem = self._folder.explain(name, error)
            raise RequestError(problem, param="model", code="invalid_adapter") from None
        if not digest:
            problem = f"model: the adapter {name!r} has been removed"
            raise RequestError(problem, param="model", code="model_not_found", status=404)
        return replace(request, adapter=digest)
