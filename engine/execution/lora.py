"""LoRA adapters on the device: low-rank terms and whole heads, for the rows that chose them.

Each adapter has a slot, which is its place in the bank of every projection. Those given at start-up
keep theirs. The others come and go in the slots that the scheduler's `AdapterSlots` hands out.
"""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from ...checkpoint.adapter import Adapter, AdapterChangedError
from ...common.errors import StartupError
from ...kernels.backend import Batch
from ...kernels.device import Mark, SideStream, bind_thread, pinned, upload
from ...kernels.low_rank import Bank
from ...kernels.low_rank_choice import checked_product
from ...layers.linear import Project, Projection
from ...models.model import Model
from ...protocol.ranks import LoadAdapter
from ...scheduling.settings import SchedulerSettings
from .lora_file import Changes, Term, check_fits, read_changes
from .memory import allocate_pool

_NONE = -1  # the slot of a row without an adapter
_RANK_STEP = 8  # a GPU's products want whole multiples
_ALIGNMENT = 64  # values

Runs = Iterable[tuple[str, int]]  # consecutive rows: their adapter's digest, and how many


@dataclass
class _Slot:
    digest: str = ""
    parts: set[tuple[Projection, int]] = field(default_factory=set)  # that it has a term for
    rank: int = 0  # of all its terms, or 0 if they differ
    heads: dict[Projection, Projection] = field(default_factory=dict)  # in place of the model's
    changes_head: bool = False


class Adapters:
    def __init__(
        self,
        model: Model,
        fixed: Iterable[Adapter],
        limits: SchedulerSettings,
        max_rank: int,  # in the slots for those on demand, which come first
    ) -> None:
        on_demand, max_rows = limits.adapter_slots, limits.max_num_batched_tokens
        self._model, self._device, self._max_rank = model, model.backend.device, max_rank
        changes = {adapter.digest: read_changes(adapter, model) for adapter in fixed}
        self._slots = [_Slot() for _ in range(on_demand + len(changes))]
        self._fixed = {digest: slot for slot, digest in enumerate(changes, on_demand)}
        self._loaded: dict[str, int] = {}
        ranks = dict.fromkeys(model.projections if on_demand else (), max_rank)
        for term in (term for each in changes.values() for term in each.terms):
            ranks[term.projection] = max(ranks.get(term.projection, 0), len(term.shrink))
        self._banks = self._allocate(ranks)
        self._product, self.fell_back = checked_product(
            model.backend, model.dtype, model.shape.hidden_size
        )
        self.can_capture = self._product.can_capture
        self._slot_of_row = torch.full([max_rows], _NONE, dtype=torch.int32, device=self._device)
        self._thread = ThreadPoolExecutor(1, "adapters", bind_thread, (self._device,))
        self._stream = SideStream(self._device)
        for digest, slot in self._fixed.items():
            self._write(slot, digest, changes[digest])
            model.weight_bytes += head.weight.nbytes if (head := changes[digest].head) else 0
        if on_demand:  # until its first load, so that checks and rehearsals have something to run
            self._write(0, "made-up", _made_up(self._banks))
            self._loaded["made-up"] = 0
        self.example = self._slots[0].digest

    def load(self, call: LoadAdapter) -> Future[None]:
        """On a thread of its own, while steps run. None of those may use the slot."""
        return self._thread.submit(self._load, call.slot, call.folder, call.digest)

    @torch.inference_mode()
    def _load(self, slot: int, folder: str, digest: str) -> None:
        try:
            adapter = Adapter.open(folder, digest=digest)
        except StartupError as error:  # it opened for whoever took its digest
            raise AdapterChangedError(error) from None
        check_fits(adapter, self._model, self._max_rank)
        changes = read_changes(adapter, self._model)
        if changes.head and self._device.type != "cpu":
            raise StartupError(
                "it has a whole head, for which a GPU has room only through --lora-modules"
            )
        if self._loaded.get(evicted := self._slots[slot].digest) == slot:
            del self._loaded[evicted]
        with self._stream.current():
            self._write(slot, adapter.digest, changes)
            Mark(self._device).wait()
        self._loaded[adapter.digest] = slot

    def select(self, runs: Runs) -> None:
        """Say whose rows the next `forward` has."""
        slots = torch.tensor(self._slots_of(runs), dtype=torch.int32)
        self._slot_of_row[: len(slots)].copy_(pinned(slots, self._device), non_blocking=True)

    def forward(self, batch: Batch, pool: Tensor) -> Tensor:
        """The model's. Nothing in it depends on the adapters, so one capture serves them all."""
        project = self._projector(self._slot_of_row[: len(batch.token_ids)])
        return self._model.forward(batch, pool, project)

    def logits(self, hidden: Tensor, runs: Runs) -> Tensor:
        slots = self._slots_of(runs)
        used = {slot: self._slots[slot] for slot in {*slots} - {_NONE}}
        if not any(each.changes_head for each in used.values()):
            return self._model.logits(hidden)
        plain = self._model.project

        def with_own_heads(x: Tensor, projection: Projection) -> Tensor:
            out = plain(x, projection)
            for slot, each in used.items():
                if head := each.heads.get(projection):
                    own = [row for row, other in enumerate(slots) if other == slot]
                    rows = upload(own, torch.int64, self._device)
                    out.index_copy_(0, rows, plain(x.index_select(0, rows), head))
            return out

        project = self._projector(upload(slots, torch.int32, self._device), with_own_heads)
        return self._model.logits(hidden, project)

    def _projector(self, slot_of_row: Tensor, plain: Project | None = None) -> Project:
        base = plain or self._model.project
        groups = self._product.group(slot_of_row, len(self._slots))

        def project(x: Tensor, projection: Projection) -> Tensor:
            out, bank = base(x, projection), self._banks.get(projection)
            return self._product.add(out, x, bank, groups) if bank else out

        return project

    def _slots_of(self, runs: Runs) -> list[int]:
        slots: list[int] = []
        for digest, rows in runs:
            own = self._fixed if digest in self._fixed else self._loaded
            slots += [own[digest] if digest else _NONE] * rows
        return slots

    def _allocate(self, ranks: dict[Projection, int]) -> dict[Projection, Bank]:
        shapes = {
            each: (len(self._slots), _round_up(rank, _RANK_STEP), *_own_shape(each))
            for each, rank in ranks.items()
        }
        sizes = (_round_up(Bank.size(*shape), _ALIGNMENT) for shape in shapes.values())
        *starts, total = accumulate(sizes, initial=0)
        flags = "--max-loras with --max-lora-rank"
        memory = allocate_pool((max(total, 1),), self._model.dtype, self._device, flags)
        self._model.weight_bytes += memory.nbytes
        return {
            each: Bank.over(memory[start:], *shape)
            for (each, shape), start in zip(shapes.items(), starts, strict=True)
        }

    def _write(self, slot: int, digest: str, changes: Changes) -> None:
        before, ranks = self._slots[slot], {len(term.shrink) for term in changes.terms}
        parts = {(term.projection, term.part) for term in changes.terms}
        rank = ranks.pop() if len(ranks) == 1 else 0
        # Mostly the adapters of a folder have one shape, and each overwrites the last whole.
        for projection, part in before.parts - parts if rank == before.rank > 0 else before.parts:
            self._banks[projection].clear(part, slot)
        after = self._slots[slot] = _Slot(digest, parts, rank)
        for term in changes.terms:
            self._banks[term.projection].write(term.part, slot, term.shrink, term.expand)
        if head := changes.head:
            matrix = self._model.backend.pack(head.weight.contiguous(), head.bias)
            after.heads[head.projection] = Projection(head.projection.parts, matrix)
        names = (projection.parts[part].name for projection, part in parts)
        after.changes_head = bool(head) or self._model.head_name in names


def _own_shape(projection: Projection) -> tuple[int, list[int]]:
    """This rank's inputs, and its outputs in each part."""
    first = projection.parts[0]
    widths = [len(range(part.outputs)[part.rows]) for part in projection.parts]
    return len(range(first.inputs)[first.columns]), widths


def _made_up(banks: dict[Projection, Bank]) -> Changes:
    terms = []
    for projection in banks:
        inputs, widths = _own_shape(projection)
        shrink, expand = torch.linspace(-1, 1, inputs), torch.linspace(-1, 1, widths[0])
        terms.append(Term(projection, 0, shrink[None] * inputs**-0.5, expand[None] / 4))
    return Changes(terms, None)


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step
