"""Works out what a piece of work belongs to, from whoever created it.

An actor that a Serve replica created belongs to the replica's application, and a task that a
left-over actor submitted is left over too. Work whose creator we cannot find is not called left
over unless it is detached itself, because the advice for left-over work is to end it.
"""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from heliostat.model.holders import HolderKind
from heliostat_state.gcs.holders.tasks import ACTOR_ID_BYTES
from heliostat_state.gcs.holders.work import Traits, Work

MAX_GENERATIONS = 100


class Ancestry:
    def __init__(
        self,
        actors: Mapping[bytes, Work],
        other_creators: Mapping[bytes, Work],
        ended_job_ids: Collection[bytes],
    ) -> None:
        """`other_creators` has tasks by their ids, and actors and tasks by their workers' ids."""
        self._actors = actors
        self._others = other_creators
        self._ended_job_ids = ended_job_ids
        self._creators: dict[bytes, Traits | None] = {}

    def traits_of(self, work: Work, generation: int = 0) -> Traits:
        traits = work.traits
        if traits.of_serve or traits.internal or traits.submission_id:
            return traits
        creator = self.creator_of(work, generation)
        if creator is not None and (creator.of_serve or creator.internal):
            return replace(
                traits, app=creator.app, of_serve=creator.of_serve, internal=creator.internal
            )
        if traits.job_id in self._ended_job_ids and (
            traits.detached or (creator is not None and creator.left_over)
        ):
            return replace(traits, left_over=True)
        return traits

    def creator_of(self, work: Work, generation: int = 0) -> Traits | None:
        parent_id = work.parent_id
        if parent_id not in self._creators:
            # A worker may now run a task that its own actor submitted, which makes a loop.
            self._creators[parent_id] = None
            parent = self._others.get(parent_id)
            if parent is None and work.traits.kind is not HolderKind.ACTOR:
                parent = self._actors.get(parent_id[-ACTOR_ID_BYTES:])
            if parent_id and parent is not None and generation < MAX_GENERATIONS:
                self._creators[parent_id] = self.traits_of(parent, generation + 1)
        return self._creators[parent_id]
