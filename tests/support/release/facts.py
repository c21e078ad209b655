"""A surface as a set of facts, such as `usage.total_tokens:number`, which may only grow."""

import json
import re

_TYPES = {bool: "boolean", int: "number", float: "number", str: "string"}
_TYPES |= {list: "array", dict: "object"}


def broken(then, now):
    """The recorded facts, by subject, that no longer hold."""
    lost = {}
    for subject, facts in then.items():
        holding = {*now.get(subject, ()), *_implied(now.get(subject, ()))}
        if missing := [fact for fact in facts if _implying(fact).isdisjoint(holding)]:
            lost[subject] = missing
    return lost


def tersely(surface):
    """For the record: without the facts that longer ones imply."""
    return {
        subject: sorted(set(facts) - set(_implied(facts))) for subject, facts in surface.items()
    }


def _implied(facts):
    """That `a.b:string` holds means that `a.b` and `a` exist, and that `a` is an object."""
    for fact in facts:
        for step in re.finditer(r"[.\[:=]| is ", fact):
            yield (path := fact[: step.start()])
            if container := {".": "object", "[": "array"}.get(step[0]):
                yield f"{path}:{container}"


def _implying(fact):
    """A choice may widen to any string, and an integer to any number."""
    return {fact, re.sub(r'=".*', ":string", fact), fact.replace(":integer", ":number")}


def of_document(value, exact=(), opaque=(), path=""):
    """The types of a JSON value's parts, and the values under `exact` keys."""
    key = path.rpartition(".")[2]
    if isinstance(value, list) and value and key not in opaque:
        return {fact for item in value for fact in of_document(item, exact, opaque, f"{path}[]")}
    if isinstance(value, dict) and value and key not in opaque:
        parts = (of_document(v, exact, opaque, _inside(path, k)) for k, v in value.items())
        return set().union(*parts)
    if value is None:
        return {path}
    if key in exact:
        return {f"{path} is {json.dumps(value)}"}
    return {f"{path}:{_TYPES[type(value)]}"}


def of_schema(schema, root, path="", open_refs=()):
    """The fields that a JSON schema allows, with their types or choices."""
    if not isinstance(schema, dict) or schema.get("$ref") in open_refs:
        return set()
    if ref := schema.get("$ref"):
        target = root
        for key in ref.split("/")[1:]:
            target = target[key]
        return of_schema(target, root, path, (*open_refs, ref))
    parts = [(path, each) for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, [])]
    parts += [(_inside(path, name), each) for name, each in schema.get("properties", {}).items()]
    parts += [(f"{path}[]", schema.get("items"))]
    facts = set().union(*(of_schema(each, root, at, open_refs) for at, each in parts))
    if "enum" in schema:
        return facts | {f"{path}={json.dumps(choice)}" for choice in schema["enum"]}
    kinds = schema.get("type", [])
    kinds = {kinds} if isinstance(kinds, str) else set(kinds)
    return facts | {f"{path}:{kind}" for kind in kinds - {"null"}} | ({path} if path else set())


def _inside(path, key):
    return f"{path}.{key}" if path else key
