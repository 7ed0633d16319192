"""Finds a policy or a limit that stands where nothing reads it, or under a misspelt name."""

import re
from collections.abc import Iterator

from heliostat.config.diagnostics import Diagnostic, DiagnosticCode
from heliostat.config.kuberay.policy import place_that_works, policy_annotation, policy_variables
from heliostat.config.parsing.document import Document, did_you_mean
from heliostat.config.policy import PolicyFile
from heliostat.config.policy_sources import POLICY_ANNOTATION, POLICY_VARIABLE
from heliostat.errors import InvalidInputError

_MAX_REPORTED = 20
_MAX_POLICY_CHARS = 2**16
_POLICY_KEYS = frozenset(PolicyFile.model_fields)
_MENTIONS_A_KEY = re.compile(rf"\b({'|'.join(_POLICY_KEYS)})\"?\s*:")
_LIMITS = frozenset(
    {"min_workers", "max_workers", "idle_timeout_s", "idle_timeout_minutes", "upscaling_speed"}
)
# The API server's own records, which repeat the names of what the user wrote.
_RECORDS = (("status",), ("metadata", "managedFields"))


def misplaced_in_manifest(document: Document) -> Iterator[Diagnostic]:
    entries = policy_variables(document)
    proper = {each.keys for each in (policy_annotation(document), *entries)}
    # The variable can take its value from an annotation of the head pod.
    field_paths = [str(each.part("valueFrom", "fieldRef", "fieldPath").data) for each in entries]
    reported = 0
    for part in _parts(document):
        parent, key = (None, *part.keys)[-2:]
        if parent == "env" and isinstance(part.data, dict):
            name, meant = str(part.data.get("name")), POLICY_VARIABLE
            is_policy = _is_our_name(name) or _holds_a_policy(part.data.get("value"))
        elif parent == "annotations":
            name, meant = str(key), POLICY_ANNOTATION
            is_policy = _is_our_name(name) or _is_our_prefix(name) or _holds_a_policy(part.data)
            is_policy &= not any(f"['{name}']" in each for each in field_paths)
        else:
            name, meant = str(key), POLICY_VARIABLE if str(key).isupper() else POLICY_ANNOTATION
            is_policy = _is_our_name(name) or (_is_heliostat(name) and _holds_a_policy(part.data))
        if is_policy and part.keys not in proper:
            fault = "nothing reads it here" if name == meant else f"did you mean {meant!r}?"
            cause = f"this policy is not used ({fault}); use {place_that_works(document)}"
            yield Diagnostic.at(part, DiagnosticCode.MISPLACED, cause)
            if (reported := reported + 1) == _MAX_REPORTED:
                return


def misplaced_in_launcher_file(document: Document) -> Iterator[Diagnostic]:
    """Sections such as `provider` and `node_config` go to a plugin, which ignores strange keys."""
    reported: list[tuple[object, ...]] = [("provider", "heliostat")]
    for part in _parts(document):
        keys, name = part.keys, str(part.keys[-1])
        is_a_type = keys[:-1] == ("available_node_types",)
        if is_a_type or any(keys[: len(each)] == each for each in reported):
            continue
        in_a_type = keys[0] == "available_node_types"
        is_in_a_section = len(keys) == (4 if in_a_type else 2)
        is_section = (_is_heliostat(name) and isinstance(part.data, dict)) or name == "policy"
        if _is_our_name(name) or (is_section and _holds_a_policy(part.data, or_some_of=True)):
            cause = "this policy is not used (did you mean 'provider.heliostat'?)"
        elif name in _POLICY_KEYS and is_in_a_section and not in_a_type:
            cause = "this setting is not used here; it belongs under provider.heliostat"
        elif name in _LIMITS and is_in_a_section:
            level = "directly under its node type" if in_a_type else "at the top of the file"
            cause = f"this limit is not used here; it belongs {level}"
        else:
            continue
        yield Diagnostic.at(part, DiagnosticCode.MISPLACED, cause)
        reported.append(keys)
        if len(reported) > _MAX_REPORTED:
            return


def _parts(document: Document) -> Iterator[Document]:
    """Everything below `document`, parents first. What YAML aliases repeat is entered once."""
    waiting, entered = [document], set()
    while waiting:
        part = waiting.pop()
        if part is not document:
            yield part
        is_record = part.keys[len(document.keys) :] in _RECORDS
        if isinstance(part.data, dict | list) and not is_record and id(part.data) not in entered:
            entered.add(id(part.data))
            items = part.data.items() if isinstance(part.data, dict) else enumerate(part.data)
            waiting += [
                Document(part.source, data, part.root, (*part.keys, key))
                for key, data in reversed(list(items))
            ]


def _is_our_name(name: str) -> bool:
    """For example `heliostat.io/policy`, `HELIOSTAT_POLICY_FILE` or `heliostat/prices`."""
    if not re.search("hel|stat", name, re.IGNORECASE) or name.startswith("checksum"):
        return False
    words = re.findall("[a-z]+", name[:200].casefold())
    if did_you_mean("".join(words), ["heliostatpolicy"], cutoff=0.85):
        return True
    if not any(map(_is_heliostat, words)):
        return False
    names_a_key = any("_".join(words).endswith(f"_{key}") for key in _POLICY_KEYS)
    return names_a_key or any(did_you_mean(word, ["policy"], cutoff=0.7) for word in words)


def _is_our_prefix(annotation: str) -> bool:
    prefix, slash, _ = annotation.partition("/")
    return bool(slash) and _is_heliostat(prefix.removesuffix(".io"))


def _is_heliostat(word: str) -> bool:
    return 7 <= len(word) <= 12 and bool(did_you_mean(word, ["heliostat"], cutoff=0.8))


def _holds_a_policy(value: object, *, or_some_of: bool = False) -> bool:
    """Whether all its keys are a policy's, or with `or_some_of` any of them."""
    if isinstance(value, str) and len(value) <= _MAX_POLICY_CHARS and _MENTIONS_A_KEY.search(value):
        try:
            value = Document.parse(value, "").data
        except InvalidInputError:
            return False
    known = [key in _POLICY_KEYS for key in value] if isinstance(value, dict) else []
    return any(known) and (or_some_of or all(known))
