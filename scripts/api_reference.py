"""The API's reference page, from descriptors that still have their comments."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    EnumDescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
    ServiceDescriptorProto,
)

_INTRODUCTION = """\
# API reference

Generated from the comments in `protos/` by `make generate`. [Calling Heliostat](api.md) has errors,
paging and the clients. A request or response with at most one plain field is shown in its method's
row. Names are as in the protos; JSON also takes them in lower camel case.
"""
# Each is how a path in a file's source information steps into that kind of declaration.
_MESSAGE, _ENUM, _SERVICE = (
    FileDescriptorProto.MESSAGE_TYPE_FIELD_NUMBER,
    FileDescriptorProto.ENUM_TYPE_FIELD_NUMBER,
    FileDescriptorProto.SERVICE_FIELD_NUMBER,
)
_MEMBER = DescriptorProto.FIELD_FIELD_NUMBER  # The same for a method and for an enum's value.

_Declaration = DescriptorProto | EnumDescriptorProto | ServiceDescriptorProto


def render(files: Iterable[FileDescriptorProto]) -> str:
    return _Page([file for file in files if not file.package.startswith("google.")]).text()


class _Entry:
    """A service, message or enum."""

    def __init__(
        self,
        file: FileDescriptorProto,
        scope: str,
        proto: _Declaration,
        comments: dict[tuple[int, ...], str],
    ) -> None:
        """The paths in `comments` start at the declaration."""
        self.proto, self.file, self.name = proto, file.name, f"{scope}.{proto.name}"
        # `heliostat.api.state.v1` is listed as `state`, and Ray's services beside their messages.
        self.group = file.package.removeprefix("heliostat.api.").partition(".")[0]
        self.comment = comments.get((), "")
        self._comments = comments

    def comment_on(self, member: int) -> str:
        return self._comments.get((_MEMBER, member), "")

    def nested(self, file: FileDescriptorProto) -> Iterator["_Entry"]:
        """The messages and enums that a message declares inside itself, at any depth."""
        if not isinstance(self.proto, DescriptorProto):
            return
        kinds: dict[int, Iterable[_Declaration]] = {
            DescriptorProto.NESTED_TYPE_FIELD_NUMBER: self.proto.nested_type,
            DescriptorProto.ENUM_TYPE_FIELD_NUMBER: self.proto.enum_type,
        }
        for kind, declarations in kinds.items():
            for position, proto in enumerate(declarations):
                own = {k[2:]: v for k, v in self._comments.items() if k[:2] == (kind, position)}
                if not (isinstance(proto, DescriptorProto) and proto.options.map_entry):
                    entry = _Entry(file, self.name, proto, own)
                    yield from (entry, *entry.nested(file))


class _Page:
    def __init__(self, files: list[FileDescriptorProto]) -> None:
        self._entries = {entry.name: entry for file in files for entry in _entries(file)}
        self._in_fields = {
            field.type_name
            for file in files
            for message in file.message_type
            for holder in (message, *message.nested_type)
            for field in holder.field
        }
        self._uses = Counter(entry.proto.name for entry in self._entries.values())

    def text(self) -> str:
        groups: dict[str, list[_Entry]] = defaultdict(list)
        for entry in self._entries.values():
            if not self._is_inline(entry):
                groups[entry.group].append(entry)
        index, body = [], []
        for group, entries in sorted(groups.items(), key=lambda item: (item[0] == "ray", item[0])):
            heading = f"Package {group}"
            services = [each for each in entries if isinstance(each.proto, ServiceDescriptorProto)]
            index.append((_link(group, heading), ", ".join(self._type(s.name) for s in services)))
            paths = sorted({entry.file for entry in entries})
            sources = ", ".join(f"[`{p.rpartition('/')[2]}`](../protos/{p})" for p in paths)
            body += [f"## {heading}\n", f"From {sources}.\n"]
            others = sorted(set(entries) - set(services), key=lambda x: (x.proto.name, x.name))
            body += [part for entry in (*services, *others) for part in self._section(entry)]
        return "\n".join([_INTRODUCTION, _table(("Package", "Services"), index), *body])

    def _section(self, entry: _Entry) -> Iterator[str]:
        yield f"### {self._heading(entry)}\n"
        proto = entry.proto
        if isinstance(proto, ServiceDescriptorProto):
            yield f"`{entry.name[1:]}`. {entry.comment}\n"
            head: tuple[str, ...] = ("Method", "Takes", "Returns")
            rows: list[tuple[str, ...]] = [
                (
                    f"`{method.name}`",
                    "a stream of " * method.client_streaming + self._type(method.input_type),
                    "a stream of " * method.server_streaming + self._type(method.output_type),
                )
                for method in proto.method
            ]
        elif isinstance(proto, EnumDescriptorProto):
            yield f"{entry.comment}\n"
            head, rows = ("Value",), [(f"`{value.name}`",) for value in proto.value]
        else:
            yield f"{entry.comment}\n"
            head = ("Field", "Type")
            rows = [(f"`{field.name}`", self._field_type(proto, field)) for field in proto.field]
        comments = [entry.comment_on(n) for n in range(len(rows))]
        if any(comments):
            rows = [(*row, comment) for row, comment in zip(rows, comments, strict=True)]
            yield _table((*head, "Meaning"), rows)
        elif len(head) == 1:
            yield ", ".join(name for (name,) in rows) + "\n"
        elif rows:
            yield _table(head, rows)

    def _is_inline(self, entry: _Entry) -> bool:
        return (
            isinstance(entry.proto, DescriptorProto)
            and entry.proto.name.endswith(("Request", "Response", "Reply"))
            and entry.name not in self._in_fields
            and len(entry.proto.field) <= 1
            and not entry.comment_on(0)
        )

    def _heading(self, entry: _Entry) -> str:
        """Without punctuation, which renderers drop from an anchor each in their own way."""
        name = entry.proto.name
        if self._uses[name] == 1:
            return name
        parent = self._entries.get(entry.name.rpartition(".")[0])
        return f"{name} in {parent.proto.name if parent else entry.group}"

    def _type(self, name: str) -> str:
        if name.startswith(".google.protobuf."):
            return name.rpartition(".")[2]
        entry = self._entries[name]
        if isinstance(message := entry.proto, DescriptorProto) and self._is_inline(entry):
            fields = (f"`{each.name}`: {self._field_type(message, each)}" for each in message.field)
            return next(fields, "nothing")
        return _link(entry.proto.name, self._heading(entry))

    def _field_type(self, message: DescriptorProto, field: FieldDescriptorProto) -> str:
        for nested in message.nested_type:
            if nested.options.map_entry and field.type_name.endswith(f".{nested.name}"):
                key, value = (self._field_type(nested, each) for each in nested.field)
                return f"map of {key} to {value}"
        scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
        kind = self._type(field.type_name) if field.type_name else scalar
        if field.label == FieldDescriptorProto.LABEL_REPEATED:
            return f"list of {kind}"
        if field.proto3_optional:
            return f"optional {kind}"
        if field.HasField("oneof_index"):
            return f"{kind}, as the one `{message.oneof_decl[field.oneof_index].name}`"
        return kind


def _entries(file: FileDescriptorProto) -> Iterator[_Entry]:
    comments: dict[tuple[int, ...], dict[tuple[int, ...], str]] = defaultdict(dict)
    for place in file.source_code_info.location:
        if text := " ".join(f"{place.leading_comments} {place.trailing_comments}".split()):
            linked = re.sub(r"`docs/([\w-]+\.md)`", r"[`\1`](\1)", text)
            comments[tuple(place.path[:2])][tuple(place.path[2:])] = linked
    kinds: dict[int, Iterable[_Declaration]] = {
        _SERVICE: file.service,
        _MESSAGE: file.message_type,
        _ENUM: file.enum_type,
    }
    for kind, declarations in kinds.items():
        for position, proto in enumerate(declarations):
            entry = _Entry(file, f".{file.package}", proto, comments[kind, position])
            yield from (entry, *entry.nested(file))


def _link(text: str, heading: str) -> str:
    return f"[{text}](#{heading.lower().replace(' ', '-')})"


def _table(head: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    def line(cells: tuple[str, ...]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"

    return line(head) + "|---" * len(head) + "|\n" + "".join(map(line, rows))
