"""`LLM`'s adapters, which come on demand as a node's do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from os import PathLike

import msgspec

from ..checkpoint.adapter import Adapter
from ..common.errors import StartupError
from ..protocol.ranks import LoadAdapter
from ..scheduling.adapters import AdapterSlots
from ..text.checked import bad_field
from ..text.request_builder import Job
from .execution.lora import Adapters


@dataclass(frozen=True)
class LoRARequest:
    """vLLM's fields. Only the files at the path decide which adapter it is."""

    lora_name: str
    lora_int_id: int
    lora_path: str | PathLike[str]  # a folder, or a name on the hub


LoraChoice = LoRARequest | Sequence[LoRARequest | None] | None


class OfflineAdapters:
    def __init__(
        self,
        adapters: Adapters | None,
        slots: AdapterSlots,
        on_other_ranks: Callable[[LoadAdapter], None],
        download_dir: str | None,
    ) -> None:
        self._adapters, self._slots, self._on_other_ranks = adapters, slots, on_other_ranks
        self._download_dir = download_dir

    def apply(self, jobs: list[Job], choice: LoraChoice) -> list[Job]:
        each = choice if isinstance(choice, Sequence) else [choice] * len(jobs)
        if not all(one is None or isinstance(one, LoRARequest) for one in each):
            raise bad_field("lora_request", "must be a LoRARequest, or a list of them")
        if len(each) != len(jobs):
            raise bad_field("lora_request", f"{len(each)} were given for {len(jobs)} prompts")
        self._drop_orders()  # of a batch that was interrupted
        places = [str(one.lora_path) if one else None for one in each]
        opened = {place: self._open(place) for place in set(places) if place is not None}
        return [
            job if place is None else _adapted(job, opened[place])
            for job, place in zip(jobs, places, strict=True)
        ]

    def load_ordered(self) -> None:
        """Call it between plans."""
        for order in self._slots.take_orders():
            assert self._adapters
            try:
                self._adapters.load(
                    call := LoadAdapter(order.slot, order.name, order.digest)
                ).result()
                self._on_other_ranks(call)
            except StartupError as error:
                raise bad_field("lora_request", f"{order.name} cannot be served: {error}") from None
            self._slots.loaded(order.digest, 0)

    def _drop_orders(self) -> None:
        self._slots.take_orders()
        for digest in list(self._slots.loading):
            self._slots.failed(digest)

    def _open(self, place: str) -> Adapter:
        if not self._adapters:
            raise bad_field("lora_request", "needs LLM(..., enable_lora=True)")
        try:
            return Adapter.open(place, self._download_dir)
        except StartupError as error:
            raise bad_field("lora_request", str(error)) from None


def _adapted(job: Job, adapter: Adapter) -> Job:
    folder = str(adapter.weights.parent.absolute())
    request = msgspec.structs.replace(job.request, adapter=adapter.digest, adapter_name=folder)
    return replace(job, request=request)
