"""Answers about clusters, their savings and their LLM deployments, from what they last reported."""

import math
import re
from collections.abc import Sequence
from typing import Any

from heliostat.api.autoscaler.v1.autoscaler_pb2 import CostRate
from heliostat.api.autoscaler.v1.savings_pb2 import ListSavingsResponse
from heliostat.api.hub.v1 import hub_pb2
from heliostat.api.hub.v1.report_pb2 import ModelList
from heliostat.errors import InvalidInputError, NotFoundError
from heliostat.storage import Database
from heliostat.wire.times import timestamp
from heliostat_telemetry.hub.cluster_table import INFO_COLUMNS, info_of
from heliostat_telemetry.hub.ledger.store import HubLedger
from heliostat_telemetry.hub.listings import Listings
from heliostat_telemetry.hub.report_store import ENDED, IS_REPORTING, SILENT
from heliostat_telemetry.hub.selection import Selection

SILENT_LISTED_S = 7 * 86_400
MAX_SAVINGS = 100
MAX_PAGE_BYTES = 3 * 2**20
MAX_CLOCK_ERROR_S = 300
_MAX_NAMED = 5

_JOINED = "reports JOIN clusters ON clusters.key = reports.cluster"
_IS_CURRENT = f"({IS_REPORTING} OR (condition = {SILENT} AND condition_s > :listed_from))"
_MODEL_TOKEN = re.compile(r"([0-9]{1,18})/([0-9]{1,4})")


class ClusterQueries:
    """Not safe for use from two threads at once."""

    def __init__(self, database: Database, ledger: HubLedger) -> None:
        self._run = database.execute
        self._ledger = ledger
        self._listings = Listings()

    def current(self, now_s: float) -> list[hub_pb2.HubCluster]:
        """All that are reporting, or went silent in the last week. They have no `total_cost`."""
        test, values = _where(Selection(), now_s, include_ended=False)
        return list(self._clusters(test, values).values())

    def page(
        self, request: hub_pb2.ListHubClustersRequest, size: int, selection: Selection, now_s: float
    ) -> hub_pb2.ListHubClustersResponse:
        test, values = _where(selection, now_s, include_ended=request.include_ended)
        ordered = f"""
            SELECT key FROM {_JOINED} WHERE {test}
            ORDER BY iif({_IS_CURRENT}, condition, {ENDED}),
                iif({_IS_CURRENT}, cost_per_hour, last_s) DESC, key
        """
        keys, next_token = self._listings.page(
            request.page_token,
            size,
            (selection, request.include_ended),
            lambda: (key for (key,) in self._run(ordered, values)),
        )
        return hub_pb2.ListHubClustersResponse(
            clusters=self._with_totals(keys),
            next_page_token=next_token,
            counts=self._counts(selection),
            cost=self._cost_rate(selection),
        )

    def one(self, selection: Selection) -> hub_pb2.GetHubClusterResponse:
        test, values = selection.as_sql()
        key, _, matches, clock_error_s = self._run(
            f"SELECT key, max(last_s), count(*), sent_s - accepted_s FROM {_JOINED} WHERE {test}",
            values,
        ).fetchone()
        if not matches:
            raise NotFoundError(
                f"no cluster has the name, owner or uid {selection.cluster!r}; "
                "`heliostat status --all-clusters` lists them"
            )
        answer = hub_pb2.GetHubClusterResponse(
            cluster=self._with_totals([key])[0], other_matches=matches - 1
        )
        for part, body in self._run("SELECT part, body FROM details WHERE cluster = ?", (key,)):
            if part == "models":
                models = ModelList.FromString(body)
                answer.models.extend(models.records)
                if models.omitted > 0:
                    answer.status.warnings.append(
                        f"its report had no room for {models.omitted:,} of its LLM deployments; "
                        "`heliostat llm list` in the cluster shows them all"
                    )
            elif part in ("status", "savings"):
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
    ) -> hub_pb2.ListHubSavingsResponse:
        test, values = _where(selection, now_s, include_ended=include_ended)
        source = f"{_JOINED} JOIN details ON details.cluster = key AND part = 'savings'"
        clusters, count, per_month, estimated = self._run(
            f"""
            SELECT count(*), total(items), total(per_month * ({IS_REPORTING})),
                total(estimated AND {IS_REPORTING})
            FROM {source} WHERE {test}
            """,
            values,
        ).fetchone()
        # The largest savings can only be in the clusters whose own largest are.
        best = self._run(
            f"""
            SELECT details.rowid, NOT {IS_REPORTING} AS gone, condition, received_s, {INFO_COLUMNS}
            FROM {source} WHERE {test} AND items > 0
            ORDER BY gone, largest_per_month DESC, key LIMIT {MAX_SAVINGS}
            """,
            values,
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
            omitted=int(count) - len(listed),
            per_month=per_month,
            estimated=bool(estimated),
            clusters=clusters,
        )

    def models(
        self, request: hub_pb2.ListHubModelsRequest, size: int, selection: Selection, now_s: float
    ) -> hub_pb2.ListHubModelsResponse:
        """The newest cluster comes first."""
        test, values = _where(selection, now_s, include_ended=request.include_ended)
        from_key, skipped = 2**62, 0
        if request.page_token:
            if not (found := _MODEL_TOKEN.fullmatch(request.page_token)):
                raise InvalidInputError("page_token is not one that ListHubModels returned")
            from_key, skipped = int(found[1]), int(found[2])
        rows = self._run(
            f"""
            SELECT details.rowid, key, condition, {INFO_COLUMNS}
            FROM {_JOINED} JOIN details ON details.cluster = key AND part = 'models'
            WHERE {test} AND items > 0 AND key <= {from_key} ORDER BY key DESC LIMIT {size + 2}
            """,
            values,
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
    ) -> list[str]:
        """For a sum of costs over that range. A week of silence is taken for the cluster's end."""
        test, values = selection.as_sql()
        names = [
            f"{namespace}/{name}" if namespace else name
            for namespace, name in self._run(
                f"""
                SELECT namespace, name FROM {_JOINED}
                WHERE condition = {SILENT} AND condition_s BETWEEN :earliest AND :latest AND {test}
                ORDER BY cost_per_hour DESC, key
                """,
                values | {"earliest": (start_s or 0) - SILENT_LISTED_S, "latest": end_s or now_s},
            )
        ]
        if not names:
            return []
        more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
        subject = "1 cluster" if len(names) == 1 else f"{len(names):,} clusters"
        return [
            f"{subject} stopped reporting without a goodbye, so any later cost is missing: "
            f"{', '.join(names[:_MAX_NAMED])}{more}"
        ]

    def _body(self, row: int) -> bytes:
        return bytes(self._run("SELECT body FROM details WHERE rowid = ?", (row,)).fetchone()[0])

    def _with_totals(self, keys: Sequence[int]) -> list[hub_pb2.HubCluster]:
        clusters = self._clusters(
            "key IN (SELECT value FROM json_each(:keys))", {"keys": str(list(keys))}
        )
        totals = self._ledger.totals(keys)
        for key, cluster in clusters.items():
            cluster.total_cost = totals.get(key, 0.0)
        return [clusters[key] for key in keys if key in clusters]

    def _clusters(self, test: str, values: dict[str, Any]) -> dict[int, hub_pb2.HubCluster]:
        clusters = {}
        for key, summary, condition, problem, version, savings, *rest in self._run(
            f"""
            SELECT key, summary, condition, problem, version, coalesce(per_month, 0),
                condition_s, first_s, last_s, {INFO_COLUMNS}
            FROM {_JOINED} LEFT JOIN details ON details.cluster = key AND part = 'savings'
            WHERE {test}
            """,
            values,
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
            if condition == ENDED:
                cluster.ClearField("cost")
        return clusters

    def _counts(self, selection: Selection) -> list[hub_pb2.ConditionCount]:
        test, values = selection.as_sql()
        source = "reports" if selection == Selection() else _JOINED
        rows = self._run(
            f"SELECT condition, count(*) FROM {source} WHERE {test} GROUP BY 1 ORDER BY 1", values
        )
        return [hub_pb2.ConditionCount(condition=each, clusters=count) for each, count in rows]

    def _cost_rate(self, selection: Selection) -> CostRate:
        test, values = selection.as_sql()
        rows = self._run(f"SELECT summary FROM {_JOINED} WHERE {IS_REPORTING} AND {test}", values)
        rates = [hub_pb2.HubCluster.FromString(summary).cost for (summary,) in rows]
        per_hour = math.fsum(each.per_hour for each in rates)
        idle = math.fsum(each.idle_per_hour for each in rates)
        return CostRate(
            per_hour=per_hour,
            idle_per_hour=idle,
            idle_share=min(idle / per_hour, 1) if per_hour else 0,
            estimated_per_hour=math.fsum(each.estimated_per_hour for each in rates),
        )


def _where(
    selection: Selection, now_s: float, *, include_ended: bool
) -> tuple[str, dict[str, Any]]:
    test, values = selection.as_sql()
    if not (include_ended or selection.cluster):
        test = f"{_IS_CURRENT} AND {test}"
    return test, {**values, "listed_from": now_s - SILENT_LISTED_S}
