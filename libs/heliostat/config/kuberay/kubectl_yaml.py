"""YAML as kubectl reads it, which is not quite as PyYAML does.

`1e3` is a number, `y` and `n` are booleans, and dates and `1:30` are text. The result then goes
through JSON, where every key is text and `2.0` is 2.
"""

import json
import re
from collections.abc import Hashable
from typing import Any

import yaml

from heliostat.config.parsing.yaml_reader import BoundedLoader

_TAG = "tag:yaml.org,2002:"
_TRUE = "y|Y|yes|Yes|YES|true|True|TRUE|on|On|ON"
_FALSE = "n|N|no|No|NO|false|False|FALSE|off|Off|OFF"
# Lengths are bounded because Go reads what overflows as a float, and then as text.
_PLAIN_SCALARS = {
    "null": "~|null|Null|NULL|",
    "merge": "<<",
    "bool": f"{_TRUE}|{_FALSE}",
    "int": r"[-+]?(0x[0-9a-fA-F]{1,16}|0b[01]{1,64}|0o?[0-7]{1,22}|0|[1-9][0-9]{0,19})",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-2]?[0-9]{1,2})?",
}
_PATTERNS = {_TAG + tag: re.compile(pattern) for tag, pattern in _PLAIN_SCALARS.items()}


class KubernetesLoader(BoundedLoader):
    def resolve(self, kind: type[yaml.Node], value: Any, implicit: Any) -> Any:
        if kind is not yaml.ScalarNode or not implicit[0]:
            return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        bare = value.replace("_", "") if re.match(r"[-+]?[0-9]", value) else value
        return next((tag for tag, form in _PATTERNS.items() if form.fullmatch(bare)), _TAG + "str")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        return {
            json.dumps(key) if isinstance(key, int | float) else key: value
            for key, value in super().construct_mapping(node, deep).items()
        }


def _boolean(_: yaml.SafeLoader, node: yaml.ScalarNode) -> bool:
    return node.value in _TRUE.split("|")


def _number(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> float:
    number = loader.construct_yaml_float(node)
    return int(number) if number.is_integer() else number


KubernetesLoader.add_constructor(_TAG + "bool", _boolean)
KubernetesLoader.add_constructor(_TAG + "float", _number)
