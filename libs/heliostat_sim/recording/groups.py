"""Infers placement groups from samples. Unlike tasks, they have ids."""

from collections.abc import Mapping
from dataclasses import replace

from heliostat.model.demand import Bundle, PlacementGroup, Strategy
from heliostat_sim.ray.jobs import JobKind, Work
from heliostat_sim.recording.guesses import Guess, Guesses


class GroupInference:
    def __init__(self, guesses: Guesses) -> None:
        self._guesses = guesses
        self._groups: dict[str, Guess] = {}
        self._ended_groups: dict[str, Guess] = {}

    def note(
        self,
        now_s: float,
        waiting: Mapping[str, PlacementGroup],
        placed: Mapping[str, Mapping[int, Bundle]],
    ) -> None:
        for name in [name for name in self._groups if name not in waiting and name not in placed]:
            ended = self._ended_groups[name] = self._groups.pop(name)
            ended.end_s = now_s
        # A group leaves the GCS's queue a moment before its nodes show it.
        for name in [name for name in placed if name in self._ended_groups]:
            if (ended := self._ended_groups.pop(name)).start_s is None:
                self._groups[name], ended.end_s = ended, None
        for name, gang in waiting.items():
            if name not in self._groups:
                bundles = (*placed.get(name, {}).values(), *gang.bundles)
                work = Work(
                    bundles, kind=JobKind.GROUP, strategy=gang.strategy, locality=gang.locality
                )
                self._groups[name] = self._guesses.add(work, now_s)[0]
        for name, parts in placed.items():
            group = self._groups.get(name)
            # Nodes report their bundles one by one.
            if group is None or len(parts) > len(group.work.bundles):
                work = Work(tuple(parts.values()), kind=JobKind.GROUP, strategy=Strategy.PACK)
                group = self._groups[name] = group or self._guesses.add(work, now_s)[0]
                group.work = replace(group.work, bundles=work.bundles)
            if group.start_s is None and name not in waiting:
                group.start_s = now_s
