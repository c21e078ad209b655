"""Which model a request's `model` means."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..checkpoint.pooling import wrong_task
from ..common.errors import RequestError
from .served import ServedModel
from .tenancy.bill import Bill

_NAMES_IN_AN_ERROR = 32


class Offer(NamedTuple):
    """One name that a request may ask for."""

    name: str
    model: ServedModel
    context_tokens: int
    adapter: str = ""  # its digest
    adapter_name: str = ""  # or its name in --lora-dir, where the fleet will take its digest


class Menu:
    """What one key may ask for now. It is made on the event loop, and any thread may read it."""

    def __init__(self, models: Iterable[ServedModel], bill: Bill | None) -> None:
        self._bill = bill
        contexts = {model: model.fleet.context_tokens for model in models}
        offers: dict[str, Offer] = {}
        for model, context in contexts.items():
            for name in model.names:
                offers.setdefault(name, Offer(name, model, context))
        for model, context in contexts.items():  # no adapter takes a model's name
            for name, digest in model.fleet.adapters.items():
                offers.setdefault(name, Offer(name, model, context, digest))
        self._contexts, self._bill = contexts, bill
        self.offers = {name: offer for name, offer in offers.items() if self._may_use(name)}

    def listed(self) -> list[Offer]:
        """With the adapters in folders. It reads the disk, as `pick` may."""
        offers = dict(self.offers)
        for model, context in self._contexts.items():
            for name in filter(self._may_use, f.names()) if (f := model.adapter_folder) else ():
                offers.setdefault(name, Offer(name, model, context, adapter_name=name))
        return list(offers.values())

    def pick(self, asked: str | None, tasks: Sequence[str] = ()) -> Offer:
        """The model must do one of the `tasks`. With none named, it is the first that does."""
        able = (o.name for task in tasks for o in self._in_order() if task in o.model.tasks)
        offer = self._named(asked or next(able, None))
        if tasks and set(tasks).isdisjoint(offer.model.tasks):
            raise wrong_task(offer.name, offer.model.checkpoint.pooling, tasks[0])
        return offer

    def _in_order(self) -> Iterator[Offer]:
        """The folders are read only if no other offer will do: a tenant may have no other."""
        yield from self.offers.values()
        yield from self.listed()

    def _named(self, asked: str | None) -> Offer:
        name = asked or next((offer.name for offer in self._in_order()), "")
        if offer := self.offers.get(name) or self._in_a_folder(name):
            if self._bill:
                self._bill.move_to(offer.model.name)
            return offer
        if not self.offers:
            raise _not_found("this server has no model that this key may use")
        names = list(self.offers)
        listed = ", ".join(names[:_NAMES_IN_AN_ERROR]) + ", ..." * (len(names) > _NAMES_IN_AN_ERROR)
        raise _not_found(f"{str(asked)[:200]!r} does not exist; this server has {listed}")

    def _in_a_folder(self, name: str) -> Offer | None:
        for model, context in self._contexts.items() if name and self._may_use(name) else ():
            if model.adapter_folder and model.adapter_folder.place(name):
                return Offer(name, model, context, adapter_name=name)
        return None

    def _may_use(self, name: str) -> bool:
        return not self._bill or self._bill.tenant.may_use(name)


def _not_found(problem: str) -> RequestError:
    return RequestError(f"model: {problem}", param="model", code="model_not_found", status=404)
