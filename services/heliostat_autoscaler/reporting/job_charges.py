"""Keeps up with what each job is to be charged for a second.

This goes through every node and every owner on it, so it takes at most about 3% of the time. In a
cluster of 10,000 nodes, passes can be half a minute apart, and the meter goes on with the last one.
"""

import asyncio
from collections.abc import Sequence

from heliostat.cost.accounts import Activity, Machines
from heliostat.cost.owners import Charge, Charges, OwnerAccount, add_to, charges_each_second
from heliostat.errors import HeliostatError, RefusedError
from heliostat.feeds.holders import UsageFeed
from heliostat.model.cluster_view import ClusterView
from heliostat.observability.conditions import Conditions
from heliostat.pacing import Pacer
from heliostat.rpc.channel import Peer

PAUSE_PER_WORK = 30


class JobCharges:
    def __init__(self, state: Peer, conditions: Conditions) -> None:
        self.each_second: Charges = {}
        self._feed = UsageFeed(state)
        self._conditions = conditions
        self._machines: Sequence[Machines] = ()

    async def update(self, view: ClusterView, machines: Sequence[Machines]) -> None:
        earlier = self._feed.usage
        problem = None
        # While no worker is busy and nothing is held on the head, there is nobody to ask about.
        if self.each_second or any(each.account.activity is Activity.BUSY for each in machines):
            problem = await self._read_usage(view.spec.policy.team_key)
        else:
            self._feed.forget()
        self._conditions.report("owners", problem and f"costs by job may be incomplete: {problem}")
        if machines is self._machines and self._feed.usage is earlier:
            return
        charges: dict[OwnerAccount, Charge] = {}
        pacer = Pacer(unhurried=True)
        async for key, charge in pacer.each(charges_each_second(view, machines, self._feed.usage)):
            add_to(charges, key, charge)
        self.each_second, self._machines = charges, machines
        await asyncio.sleep(pacer.work_s * PAUSE_PER_WORK)

    async def _read_usage(self, team_key: str) -> str | None:
        """Returns what is wrong with it."""
        try:
            await self._feed.refresh(team_key)
        except HeliostatError as error:
            self._feed.forget()
            # Only a state service that has no GCS refuses, and that is no fault.
            return None if isinstance(error, RefusedError) else str(error)
        return next(iter(self._feed.warnings), None)
