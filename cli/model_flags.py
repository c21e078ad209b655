"""Flags for one model among several."""

import inspect
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any, TypeVar

import typer
from typer.main import get_command

from ..common.errors import StartupError
from .groups import flag_of, with_flag_groups

Groups = TypeVar("Groups", bound=tuple[Any, ...])

# These concern a router's process, so no model has its own.
ROUTER_WIDE = {
    *("host", "port", "redis_url", "cluster_tls_dir", "shutdown_timeout", "idle_timeout"),
    *("log_level", "log_format", "root_path", "node_headers", "allowed_origins", "api_key"),
    *("ssl_certfile", "ssl_keyfile", "tenants", "otlp_traces_endpoint", "trust_node_code"),
    *("response_store", "response_expiry", "startup_wait", "as_vllm", "listen_fd", "lifeline_fd"),
}
# These describe one checkpoint, so no model inherits them.
OF_ONE_MODEL = {
    *("served_model_name", "revision", "tokenizer", "tokenizer_revision", "hf_overrides"),
    *("chat_template", "tool_call_parser", "reasoning_parser", "default_chat_template_kwargs"),
    *("lora_modules", "lora_dir", "runner", "convert", "pooler_config", "speculative_config"),
}


def for_each_model(models: Sequence[str], own: Iterable[str], groups: Groups) -> dict[str, Groups]:
    """`groups` has the command's flags, and `own` the values of its `--model-flags`."""
    if twice := _repeated(models):
        raise StartupError(f"the model {twice} is given twice")
    each = dict.fromkeys(models, groups) if len(models) == 1 else _shared_out(models, groups)
    for text in own:
        model, *words = split(text, "--model-flags") or [""]
        if model not in each:
            raise StartupError(f"--model-flags must start with one of {', '.join(models)}")
        each[model] = with_flags(each[model], words, f"--model-flags {model}")
    names = [name for m in models for name in set(_value(each[m], "served_model_name") or [m])]
    if twice := _repeated(names):
        raise StartupError(f"two models have the name {twice}")
    return each


def with_flags(groups: Groups, words: list[str], origin: str) -> Groups:
    """The groups, changed by a command line of their own flags."""
    given: dict[str, Any] = {}

    def command(**values: Any) -> None:
        given.update({name: value for name, value in values.items() if value not in (None, [])})

    if wide := [word for word in words if _field_of(word) in ROUTER_WIDE]:
        raise StartupError(f"{origin}: {wide[0].partition('=')[0]} is the same for every model")
    keyword = inspect.Parameter.KEYWORD_ONLY
    command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(field.name, keyword, default=None, annotation=field.type)
            for group in groups
            for field in fields(group)
            if field.name not in ROUTER_WIDE
        ]
    )
    app = typer.Typer(add_completion=False)
    spelling = {"token_normalize_func": lambda token: token.replace("_", "-")}
    app.command(add_help_option=False, context_settings=spelling)(with_flag_groups(command))
    try:
        get_command(app)(words, standalone_mode=False)
    except Exception as error:  # usage errors have no public base in every Typer
        message = error.format_message() if hasattr(error, "format_message") else error
        raise StartupError(f"{origin}: {message}") from None
    return _changed(groups, given)


def split(text: str, origin: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise StartupError(f"{origin}: {error}") from None


def without(groups: Groups, names: Collection[str]) -> Groups:
    """With those fields at their defaults."""
    return _changed(
        groups, {f.name: f.default for g in groups for f in fields(g) if f.name in names}
    )


def only(groups: Groups, names: Collection[str]) -> Groups:
    return without(groups, {f.name for g in groups for f in fields(g)}.difference(names))


@contextmanager
def blaming(model: str, among: Collection[str]) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"{model}: {error}" if len(among) > 1 else str(error)) from None


def _shared_out(models: Sequence[str], groups: Groups) -> dict[str, Groups]:
    names = _value(groups, "served_model_name") or models
    if len(names) != len(models):
        raise StartupError(
            f"--served-model-name needs one name for each of the {len(models)} models; "
            "give aliases in --model-flags"
        )
    for name in sorted(OF_ONE_MODEL - {"served_model_name"}):
        if without(groups, [name]) != groups:
            raise StartupError(
                f"{flag_of(name)} is for one model; say which, as in "
                f"--model-flags '{models[0]} {flag_of(name)} ...'"
            )
    if names is models:
        return dict.fromkeys(models, groups)
    return {
        m: _changed(groups, {"served_model_name": [n]}) for m, n in zip(models, names, strict=True)
    }


def _changed(groups: Groups, values: dict[str, Any]) -> Groups:
    changed: Any = tuple(
        replace(group, **{name: value for name, value in values.items() if hasattr(group, name)})
        for group in groups
    )
    return changed  # type: ignore[no-any-return]


def _value(groups: tuple[Any, ...], name: str) -> Any:
    return next(getattr(group, name) for group in groups if hasattr(group, name))


def _field_of(word: str) -> str:
    return word.partition("=")[0][2:].replace("-", "_") if word.startswith("--") else ""


def _repeated(names: Sequence[str]) -> str | None:
    return next((name for name in names if names.count(name) > 1), None)
