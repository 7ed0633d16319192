"""The templates, in which every value is escaped unless the template itself made it."""

import dataclasses
import json
import re
import time

import jinja2
from google.protobuf.timestamp_pb2 import Timestamp
from markupsafe import Markup, escape

from heliostat.model.reason import counted
from heliostat.wire import hub_words
from heliostat.wire.times import seconds
from heliostat.words.text import plain
from heliostat_web import assets
from heliostat_web.charts import Chart

_COMMAND = re.compile(r"`([\w .=/-]+)`")
# The year 3000. Any time can come in a report.
_LATEST_S = 32_503_680_000


def _seconds(moment: Timestamp | float) -> float:
    return seconds(moment) if isinstance(moment, Timestamp) else moment


def _local_time(moment: Timestamp | float, *, dated: bool = False) -> Markup:
    """`live.js` turns it into the reader's own time, with no date for today unless `dated`."""
    utc = time.gmtime(min(max(_seconds(moment), 0), _LATEST_S))
    mark = " data-dated" * dated
    return Markup(time.strftime(f'<time datetime="%FT%TZ"{mark}>%F %T UTC</time>', utc))


def _age(moment: Timestamp | float, end: Timestamp | None = None) -> str:
    return hub_words.span((seconds(end) if end else time.time()) - _seconds(moment))


def _prose(sentence: str) -> Markup:
    """Sets the commands and keys that a sentence quotes as code.

    The backticks stay, since they may be part of a user's name.
    """
    return Markup(_COMMAND.sub(r"<code><i>`</i>\1<i>`</i></code>", str(escape(plain(sentence)))))


def _chart_json(chart: Chart) -> str:
    data = dataclasses.asdict(chart, dict_factory=lambda items: {k: _shown(x) for k, x in items})
    return json.dumps(data, separators=(",", ":"))


def _shown(value: object) -> object:
    """As on a terminal, a control character or a right-to-left mark is spelt out."""
    return plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("heliostat_web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_shown,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters |= {
    "age": _age,
    "chart_json": _chart_json,
    "counted": counted,
    "local_time": _local_time,
    "money": lambda amount, estimated=False: hub_words.money(amount, estimated=bool(estimated)),
    "number": "{:,}".format,
    "percent": "{:.0%}".format,
    "prose": _prose,
}
TEMPLATES.globals |= {"asset_url": assets.url_of, "hub_words": hub_words, "now": time.time}
