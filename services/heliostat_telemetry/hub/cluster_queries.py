"""Answers about clusters, their savings and their LLM deployments, from what they last reported.

No step of a query reads more than a slice of the clusters that have ended.
"""

import heapq
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from heliostat.api.autoscaler.v1.autoscaler_pb2 import CostRate
from heliostat.api.autoscaler.v1.savings_pb2 import ListSavingsResponse
from heliostat.api.hub.v1 import hub_pb2
from heliostat.api.hub.v1.report_pb2 import ModelList
from heliostat.api.telemetry.v1.timeline_pb2 import GetTimelineResponse
from heliostat.errors import InvalidInputError, NotFoundError
from heliostat.storage import Database
from heliostat.wire.hub_words import full_name
from heliostat.wire.times import timestamp
from heliostat_telemetry.hub import slices
from heliostat_telemetry.hub.cluster_table import INFO_COLUMNS, info_of
from heliostat_telemetry.hub.explanation_store import ExplanationStore
from heliostat_telemetry.hub.ledger.store import HubLedger
from heliostat_telemetry.hub.listings import Listing, Listings
from heliostat_telemetry.hub.report_store import ENDED, HEALTHY, IS_REPORTING, SILENT
from heliostat_telemetry.hub.selection import Selection
from heliostat_telemetry.hub.slices import IN_KEYS, PAST_ALL_KEYS, Steps
from heliostat_telemetry.timeline_store import TimelineQuery, TimelineStore

SILENT_LISTED_S = 7 * 86_400
MAX_SAVINGS = 100
MAX_PAGE_BYTES = 3 * 2**20
MAX_CLOCK_ERROR_S = 300
MAX_MATCHING_JOBS = 3
_MAX_NAMED = 5

_JOINED = "reports NOT INDEXED CROSS JOIN clusters ON clusters.key = reports.cluster"
_WITH_PART = f"{_JOINED} CROSS JOIN details ON details.cluster = key AND part = :part"
_OF_KEYS = f"reports.cluster {IN_KEYS}"
# No search has a NUL, so none matches across two of these.
_SEARCHED = """(
    SELECT clusters.namespace || '/' || name || char(0) || owner_name || char(0) || team
    FROM clusters WHERE key = cluster
)"""
_MODEL_TOKEN = re.compile(r"([0-9]{1,18})/([0-9]{1,4})")


class Match(NamedTuple):
    key: int
    cluster: hub_pb2.HubCluster
    other_matches: int
    clock_error_s: float


class ClusterQueries:
    """Not safe for use from two threads at once."""

    def __init__(self, database: Database, ledger: HubLedger) -> None:
        self._database = database
        self._run = database.execute
        self._ledger = ledger
        self._listings = Listings()
        self._explanations = ExplanationStore(database)

    def current(self, now_s: float) -> Steps[list[hub_pb2.HubCluster]]:
        """All that are reporting, or went silent in the last week. They have no `total_cost`."""
        found: list[hub_pb2.HubCluster] = []
        for keys in slices.sliced((yield from self._current_keys(Selection(), now_s))):
            found += (x for x in self._clusters(keys).values() if x.condition != ENDED)
            yield
        return found

    def page(
        self, request: hub_pb2.ListHubClustersRequest, size: int, selection: Selection, now_s: float
    ) -> Steps[hub_pb2.ListHubClustersResponse]:
        text = request.query.casefold()
        query, start = (selection, request.include_ended, text), 0
        if request.page_token:
            listing, start = self._listings.find(request.page_token, query)
        else:
            keys = yield from self._current_keys(selection, now_s, text)
            # Whatever ends from here on is among those keys, or is new.
            latest = f"SELECT max(condition_s) FROM reports WHERE condition = {ENDED}"
            below = max(self._run(latest).fetchone()[0] or 0, now_s), PAST_ALL_KEYS
            has_ended = request.include_ended or selection.cluster
            listing = Listing(keys, now_s, below if has_ended else None)
        end = start + size
        yield from self._add_ended(listing, selection, text, end + 1)
        counts = yield from self._counts(selection)
        cost = yield from self._cost_rate(selection)
        return hub_pb2.ListHubClustersResponse(
            clusters=self._rows(listing.keys[start:end], text),
            next_page_token=self._listings.next_token(listing, end, query),
            counts=counts,
            cost=cost,
        )

    def last_to_report(self, selection: Selection) -> Steps[Match]:
        if not selection.cluster:
            raise InvalidInputError("cluster is required")
        matches, latest = 0, (-math.inf, 0, 0.0)
        for source, values in slices.scopes(self._database, selection):
            rows = self._run(
                f"SELECT last_s, cluster, sent_s - accepted_s FROM {source}", values
            ).fetchall()
            matches, latest = matches + len(rows), max([latest, *rows])
            yield
        _, key, clock_error_s = latest
        # Upkeep may have dropped it between two steps.
        if not (found := self._clusters([key])):
            raise NotFoundError(
                f"no cluster has the name, owner or uid {selection.cluster!r}; "
                "`heliostat status --all-clusters` lists them"
            )
        return Match(key, found[key], matches - 1, clock_error_s)

    def timeline(self, selection: Selection, query: TimelineQuery) -> Steps[GetTimelineResponse]:
        key, *_ = yield from self.last_to_report(selection)
        return TimelineStore(self._database).answer(query, key)

    def one(self, selection: Selection) -> Steps[hub_pb2.GetHubClusterResponse]:
        key, cluster, others, clock_error_s = yield from self.last_to_report(selection)
        cluster.total_cost = self._ledger.totals([key]).get(key, 0.0)
        answer = hub_pb2.GetHubClusterResponse(cluster=cluster, other_matches=others)
        parts = "part IN ('models', 'savings', 'status')"
        query = f"SELECT part, body FROM details WHERE cluster = ? AND {parts}"
        for part, body in self._run(query, (key,)):
            if part == "models":
                models = ModelList.FromString(body)
                answer.models.extend(models.records)
                if models.omitted > 0:
                    answer.status.warnings.append(
                        f"its report had no room for {models.omitted:,} of its LLM deployments; "
                        "`heliostat llm list` in the cluster shows them all"
                    )
            else:
                getattr(answer, part).SetInParent()
                getattr(answer, part).MergeFromString(body)
        if answer.HasField("status") and abs(clock_error_s) > MAX_CLOCK_ERROR_S:
            answer.status.warnings.append(
                f"the cluster's clock is {abs(clock_error_s) / 60:,.0f} minutes "
                f"{'ahead of' if clock_error_s > 0 else 'behind'} the hub's, so the times of its "
                "events and costs are off by as much"
            )
        return answer

    def savings(
        self, selection: Selection, now_s: float, *, include_ended: bool
    ) -> Steps[hub_pb2.ListHubSavingsResponse]:
        test, values = selection.as_sql()
        values["part"] = "savings"
        clusters, count, per_month, estimated = 0, 0, 0.0, False
        # The largest savings can only be in the clusters whose own largest are.
        largest: list[tuple[bool, float, int]] = []
        for keys in (yield from self._candidates(selection, now_s, include_ended)):
            for key, is_reporting, items, amount, most, is_estimated in self._run(
                f"""
                SELECT key, {IS_REPORTING}, items, per_month, largest_per_month, estimated
                FROM {_WITH_PART} WHERE {_OF_KEYS} AND {test}
                """,
                values | {"keys": str(keys)},
            ):
                clusters, count = clusters + 1, count + items
                if is_reporting:
                    per_month, estimated = per_month + amount, estimated or is_estimated
                if items > 0:
                    largest.append((not is_reporting, -most, key))
            largest = heapq.nsmallest(MAX_SAVINGS, largest)
            yield
        best = self._run(
            f"""
            SELECT details.rowid, NOT {IS_REPORTING} AS gone, condition, received_s, {INFO_COLUMNS}
            FROM {_WITH_PART} WHERE {_OF_KEYS} ORDER BY gone, largest_per_month DESC, key
            """,
            {"part": "savings", "keys": str([key for _, _, key in largest])},
        ).fetchall()
        found = [
            (gone, saving, condition, received_s, info)
            for row, gone, condition, received_s, *info in best
            for saving in ListSavingsResponse.FromString(self._body(row)).savings[:MAX_SAVINGS]
        ]
        found.sort(key=lambda each: (each[0], -each[1].per_month))
        listed = [
            hub_pb2.HubSaving(
                cluster=info_of(*info), saving=saving, condition=state, report_time=timestamp(at_s)
            )
            for _, saving, state, at_s, info in found[:MAX_SAVINGS]
        ]
        return hub_pb2.ListHubSavingsResponse(
            savings=listed,
            omitted=max(count - len(listed), 0),
            per_month=per_month,
            estimated=bool(estimated),
            clusters=clusters,
        )

    def models(
        self, request: hub_pb2.ListHubModelsRequest, size: int, selection: Selection, now_s: float
    ) -> Steps[hub_pb2.ListHubModelsResponse]:
        """The newest cluster comes first."""
        test, values = selection.as_sql()
        from_key, skipped = PAST_ALL_KEYS, 0
        if request.page_token:
            if not (found := _MODEL_TOKEN.fullmatch(request.page_token)):
                raise InvalidInputError("page_token is not one that ListHubModels returned")
            from_key, skipped = int(found[1]), int(found[2])
        newest: list[int] = []
        for keys in (yield from self._candidates(selection, now_s, request.include_ended)):
            with_models = self._run(
                f"SELECT key FROM {_WITH_PART} WHERE {_OF_KEYS} AND {test} AND items > 0",
                values | {"part": "models", "keys": str([x for x in keys if x <= from_key])},
            )
            newest = heapq.nlargest(size + 2, newest + [key for (key,) in with_models])
            yield
        rows = self._run(
            f"""
            SELECT details.rowid, key, condition, {INFO_COLUMNS}
            FROM {_WITH_PART} WHERE {_OF_KEYS} ORDER BY key DESC
            """,
            {"part": "models", "keys": str(newest)},
        ).fetchall()
        answer, room = hub_pb2.ListHubModelsResponse(), MAX_PAGE_BYTES
        for row, key, condition, *info in rows:
            records = ModelList.FromString(self._body(row)).records
            for index in range(skipped if key == from_key else 0, len(records)):
                if len(answer.models) == size or room < 0:
                    answer.next_page_token = f"{key}/{index}"
                    return answer
                room -= answer.models.add(
                    cluster=info_of(*info), record=records[index], condition=condition
                ).ByteSize()
        return answer

    def silence_warnings(
        self, selection: Selection, start_s: float | None, end_s: float | None, now_s: float
    ) -> Steps[list[str]]:
        """For a sum of costs over that range. A week of silence is taken for the cluster's end."""
        count = 0
        costliest: list[tuple[float, int]] = []
        earliest_s = (start_s or 0) - SILENT_LISTED_S
        for scope in slices.scopes(self._database, selection):
            below = end_s or now_s, PAST_ALL_KEYS
            for rows in self._latest(scope, SILENT, below, "cost_per_hour", earliest_s=earliest_s):
                count += len(rows)
                costliest = sorted(costliest + [(-cost, key) for _, key, cost in rows])[:_MAX_NAMED]
                yield
        if not count:
            return []
        named = self._clusters([key for _, key in costliest])
        names = [full_name(named[key].info) for _, key in costliest if key in named]
        more = f" and {count - len(names):,} more" if count > len(names) else ""
        subject = "1 cluster" if count == 1 else f"{count:,} clusters"
        return [
            f"{subject} stopped reporting without a goodbye, so any later cost is missing: "
            f"{', '.join(names)}{more}"
        ]

    def _current_keys(self, selection: Selection, now_s: float, text: str = "") -> Steps[list[int]]:
        """Of those that report or went silent in the last week, in the order of a listing."""
        found: list[tuple[int, float, int, str]] = []
        columns = f"condition, -cost_per_hour, cluster, {_searched(text)}"
        for source, values in slices.scopes(self._database, selection):
            for test in (IS_REPORTING, f"condition = {SILENT} AND condition_s > :listed_from"):
                found += self._run(
                    f"SELECT {columns} FROM {source} AND {test}",
                    values | {"listed_from": now_s - SILENT_LISTED_S},
                )
            yield
        matches = {key for _, _, key, names in found if text in names.casefold()}
        for keys in slices.sliced([key for _, _, key, _ in found if key not in matches]):
            matches.update(key for key, _ in self._explanations.jobs_named(keys, text))
            yield
        return [key for _, _, key, _ in sorted(found) if key in matches]

    def _add_ended(
        self, listing: Listing, selection: Selection, text: str, length: int
    ) -> Steps[None]:
        """Until the list has that length, or all. A week of silence is taken for an end."""
        while (below := listing.goes_on_below) and (wanted := length - len(listing.keys)) > 0:
            long_silent = min(below, (listing.made_s - SILENT_LISTED_S, PAST_ALL_KEYS))
            found: list[tuple[float, int]] = []
            for scope in slices.scopes(self._database, selection):
                for condition, top in ((ENDED, below), (SILENT, long_silent)):
                    for rows in self._latest(scope, condition, top, _searched(text), wanted):
                        found += (row[:2] for row in rows if text in row[2].casefold())
                        found = heapq.nlargest(wanted, found)
                        yield
                        if len(found) == wanted and rows and rows[-1][:2] <= found[-1]:
                            break
            # A second call with the same token may have been quicker.
            if listing.goes_on_below == below:
                listing.keys.extend(key for _, key in found)
                listing.goes_on_below = found[-1] if len(found) == wanted else None

    def _latest(
        self,
        scope: slices.Scope,
        condition: int,
        below: tuple[float, int],
        column: str,
        first_rows: int = 0,
        earliest_s: float = -math.inf,
    ) -> Iterator[list[tuple[float, int, Any]]]:
        """In slices: when each came into that condition, its key, and its value of `column`."""
        most = first_rows or slices.SLICE_ROWS
        while True:
            rows = self._run(
                f"""
                SELECT condition_s, cluster, {column} FROM {scope.source}
                    AND condition = {condition} AND condition_s BETWEEN :earliest AND :time
                    AND (condition_s < :time OR cluster < :key)
                ORDER BY condition_s DESC, cluster DESC LIMIT {most}
                """,
                scope.values | {"earliest": earliest_s, "time": below[0], "key": below[1]},
            ).fetchall()
            yield rows
            if len(rows) < most:
                return
            below, most = rows[-1][:2], slices.SLICE_ROWS

    def _candidates(
        self, selection: Selection, now_s: float, include_ended: bool
    ) -> Steps[Iterator[list[int]]]:
        """Slices of keys, among which are all whose savings and models are asked for."""
        if selection.cluster:
            return slices.matches(self._database, selection)
        if include_ended:
            return self._all_with_details()
        return slices.sliced((yield from self._current_keys(selection, now_s)))

    def _all_with_details(self) -> Iterator[list[int]]:
        below = PAST_ALL_KEYS
        while keys := slices.with_details(self._database, below):
            below = keys[-1]
            yield keys

    def _body(self, row: int) -> bytes:
        return bytes(self._run("SELECT body FROM details WHERE rowid = ?", (row,)).fetchone()[0])

    def _rows(self, keys: Sequence[int], text: str) -> list[hub_pb2.HubCluster]:
        clusters = self._clusters(keys)
        totals = self._ledger.totals(keys)
        for key, cluster in clusters.items():
            cluster.total_cost = totals.get(key, 0.0)
        searched = [key for key, each in clusters.items() if text and each.condition != ENDED]
        for key, names in self._explanations.jobs_named(searched, text):
            names.sort(key=lambda name: name.casefold() != text)
            clusters[key].matching_jobs.extend(names[:MAX_MATCHING_JOBS])
            clusters[key].more_matching_jobs = len(names[MAX_MATCHING_JOBS:])
        return [clusters[key] for key in keys if key in clusters]

    def _clusters(self, keys: Sequence[int]) -> dict[int, hub_pb2.HubCluster]:
        clusters = {}
        for key, summary, condition, problem, version, savings, *rest in self._run(
            f"""
            SELECT key, summary, condition, problem, version, coalesce(per_month, 0),
                condition_s, first_s, last_s, {INFO_COLUMNS}
            FROM {_JOINED} LEFT JOIN details ON details.cluster = key AND part = 'savings'
            WHERE {_OF_KEYS}
            """,
            {"keys": str(list(keys))},
        ):
            clusters[key] = cluster = hub_pb2.HubCluster(
                info=info_of(*rest[3:]),
                condition=condition,
                problem=problem,
                condition_time=timestamp(rest[0]),
                first_report_time=timestamp(rest[1]),
                last_report_time=timestamp(rest[2]),
                savings_per_month=savings,
                version=version,
            )
            cluster.MergeFromString(summary)
            cluster.estimated = cluster.cost.estimated_per_hour > 0
            if condition == ENDED:
                cluster.ClearField("cost")
            if condition != HEALTHY:
                cluster.ClearField("waiting_reason")
        return clusters

    def _counts(self, selection: Selection) -> Steps[list[hub_pb2.ConditionCount]]:
        counts: Counter[int] = Counter()
        if selection.cluster:
            for source, values in slices.scopes(self._database, selection):
                counts.update(x for (x,) in self._run(f"SELECT condition FROM {source}", values))
                yield
        else:
            test, values = selection.as_sql()
            query = "SELECT condition, sum(clusters) FROM condition_counts AS clusters"
            counts.update(dict(self._run(f"{query} WHERE {test} GROUP BY 1", values)))
        return [
            hub_pb2.ConditionCount(condition=each, clusters=count)  # type: ignore[arg-type]
            for each, count in sorted(counts.items())
        ]

    def _cost_rate(self, selection: Selection) -> Steps[CostRate]:
        rates: list[CostRate] = []
        for source, values in slices.scopes(self._database, selection):
            rows = self._run(f"SELECT summary FROM {source} AND {IS_REPORTING}", values)
            rates += (hub_pb2.HubCluster.FromString(summary).cost for (summary,) in rows)
            yield
        per_hour = math.fsum(each.per_hour for each in rates)
        idle = math.fsum(each.idle_per_hour for each in rates)
        return CostRate(
            per_hour=per_hour,
            idle_per_hour=idle,
            idle_share=min(idle / per_hour, 1) if per_hour else 0,
            estimated_per_hour=math.fsum(each.estimated_per_hour for each in rates),
        )


def _searched(text: str) -> str:
    """The column in which to look for it. A list without a search reads no names."""
    return _SEARCHED if text else "''"
