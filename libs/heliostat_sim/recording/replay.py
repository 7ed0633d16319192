"""A recording as a workload.

The replay begins with the recording's first nodes, if the config has their types. A recording does
not show everything:

- A stream of tasks under a concurrency limit never queues, so it becomes a few long tasks. The cost
  stays close, but the waits are those of fewer jobs.
- The start of a worker process counts as running time.
- Unfinished work runs until the recording shows it withdrawn, or to the end.
- Tasks, actors and Serve replicas look alike. Work that never waited has no selector or strategy,
  and ties to one node are dropped.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from heliostat.config.parsing.durations import MAX_DURATION_S
from heliostat.errors import InvalidInputError, LimitExceededError
from heliostat.model.demand import (
    Bundle,
    LabelRule,
    Locality,
    PlacementGroup,
    Request,
    Selector,
    Strategy,
)
from heliostat.model.reason import counted, duration
from heliostat.model.resources import Resources, to_shape
from heliostat_sim.engine import Simulation
from heliostat_sim.ray.jobs import JobKind
from heliostat_sim.recording.boots import recorded_supplies
from heliostat_sim.recording.file import Reader
from heliostat_sim.recording.groups import GroupInference
from heliostat_sim.recording.guesses import Guess, Guesses
from heliostat_sim.recording.inference import Inference
from heliostat_sim.recording.records import BootRecord, Counts, Rule, Sample
from heliostat_sim.workloads.workload import Workload, name_by_shape

# Samples come at least once a minute, so a longer silence is a time that was not recorded.
GAP_S = 90.0
# Across a longer gap, work is not taken to have gone on.
BRIDGED_GAP_S = 600.0

UNKNOWABLE = (
    "A recording has each node's use and each queue's length, not tasks, so jobs and their lengths "
    "are inferred. It cannot know what waits for what: work arrives when it did, however soon "
    "earlier work ends here. It misses work shorter than a second and work that replaced work "
    "without queuing, and it knows nothing of shortages or pre-emptions."
)


def load_recording(path: Path) -> Workload:
    replay, caveats = _Replay(), [UNKNOWABLE]
    try:
        with path.open("rb") as file:
            reader = Reader(file, str(path))
            for sample in reader.samples():
                replay.take(sample)
        replay.inference.finish(replay.now_s)
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error
    except IndexError:
        raise InvalidInputError(
            f"{path}, byte {reader.whole_bytes}: a sample names an unknown node or bundle"
        ) from None
    except LimitExceededError as error:
        if not replay.now_s:
            raise InvalidInputError(f"{path} cannot be replayed: {error}") from error
        caveats.append(f"Only its first {duration(replay.now_s)} are replayed, since {error}.")
    if not replay.now_s:
        raise InvalidInputError(f"{path} has fewer than two samples; record for longer")
    if reader.damaged:
        caveats.append(f"It is damaged at byte {reader.whole_bytes}, and is replayed up to there.")
    if replay.gaps_s:
        caveats.append(
            f"It has {counted(len(replay.gaps_s), 'gap')} of {duration(sum(replay.gaps_s))}. "
            f"Work is taken to go on across a gap of up to {duration(BRIDGED_GAP_S)}, and to end "
            "before a longer one."
        )
    guesses = sorted(replay.guesses, key=lambda guess: guess.submit_s)
    load_s: defaultdict[Bundle, float] = defaultdict(float)
    for guess in guesses:
        for bundle in guess.work.bundles if guess.start_s is not None else ():
            load_s[bundle] += min(guess.length_s, replay.now_s - guess.submit_s)
    supplies, default_supply = recorded_supplies(replay.boots)
    return Workload(
        name=path.stem,
        description=f"A recording, in which at most {counted(replay.peak, 'worker')} ran.",
        duration_s=replay.now_s,
        start_s=replay.start_s,
        schedule=partial(_schedule, guesses, replay.floors, replay.first_nodes),
        load_s=load_s,
        jobs=len(guesses),
        supplies=supplies,
        default_supply=default_supply,
        caveats=tuple(caveats),
    )


class _Replay:
    """Follows the samples, and passes on what they add up to. Times count from the first."""

    def __init__(self) -> None:
        self.guesses = Guesses()
        self.inference = Inference(self.guesses)
        self._groups = GroupInference(self.guesses)
        self.start_s = self.now_s = 0.0
        self.gaps_s: list[float] = []
        self.floors: list[tuple[float, tuple[Request, ...]]] = [(0.0, ())]
        self.first_nodes: Counter[str] = Counter()
        self.peak = 0
        self.boots: list[BootRecord] = []
        self._live: set[str] = set()
        self._forget()

    def take(self, sample: Sample) -> None:
        if not self.start_s:
            self.start_s = sample.time_s
            self.first_nodes.update(node.node_type for node in sample.joined if not node.is_head)
        # A clock that was set back must not turn time round.
        now_s = max(sample.time_s - self.start_s, self.now_s)
        if now_s > MAX_DURATION_S:
            raise LimitExceededError(f"it spans more than {MAX_DURATION_S / 86_400:.0f} days")
        if sample.first and now_s - self.now_s > GAP_S:
            self.gaps_s.append(now_s - self.now_s)
            if now_s - self.now_s > BRIDGED_GAP_S:
                self._apply(Sample(sample.time_s, first=True))
        self.now_s = now_s
        self.boots += sample.boots
        self._apply(sample)

    def _forget(self) -> None:
        self._bundles: list[Bundle] = []
        self._nodes: list[str] = []
        self._heads: set[str] = set()
        self._requests: dict[Bundle, int] = {}
        self._floor: tuple[Request, ...] = ()
        self._gangs: dict[str, PlacementGroup] = {}
        self._reserved: dict[str, tuple[tuple[str, int, int], ...]] = {}

    def _apply(self, sample: Sample) -> None:
        changed: dict[str, tuple[Resources, bool]] = {}
        regrouped = bool(sample.first or sample.gangs or sample.gangs_left)
        if sample.first:
            changed, self._live = dict.fromkeys(sorted(self._live), ({}, False)), set()
            self._forget()
        self._bundles += (
            Bundle(to_shape(each.amounts), tuple(map(_selector, each.selectors)) or ((),))
            for each in sample.bundles
        )
        for node in sample.joined:
            self._nodes.append(node.id)
            self._live.add(node.id)
            changed[node.id] = {}, False
            self._heads |= {node.id} if node.is_head else set()
        for load in sample.loads:
            name = self._nodes[load.node]
            held = load.busy and not (load.used or load.reserved or name in self._heads)
            changed[name] = load.used, held
            regrouped |= self._reserved.pop(name, ()) != load.reserved
            self._reserved |= {name: load.reserved} if load.reserved else {}
        for name in (self._nodes[index] for index in sample.left):
            changed[name] = {}, False
            self._live.discard(name)
            regrouped |= bool(self._reserved.pop(name, ()))
        self.peak = max(self.peak, len(self._live) - len(self._heads & self._live))
        self._note_demand(sample)
        self.inference.note(self.now_s, self._requests, changed)
        if regrouped:
            placed: defaultdict[str, dict[int, Bundle]] = defaultdict(dict)
            for reserved in self._reserved.values():
                for group, position, bundle in reserved:
                    placed[group][position] = self._bundles[bundle]
            self._groups.note(self.now_s, self._gangs, placed)

    def _note_demand(self, sample: Sample) -> None:
        if sample.requests is not None:
            self._requests = dict(self._counted(sample.requests))
        if sample.floor is not None:
            self._floor = self._counted(sample.floor)
        if self._floor != self.floors[-1][1]:
            self.floors.append((self.now_s, self._floor))
        for name in sample.gangs_left:
            self._gangs.pop(name, None)
        for gang in sample.gangs:
            near = gang.locality
            locality = near and Locality(near[0], Strategy(near[1]), _selector(near[2]))
            if bundles := tuple(self._bundles[index] for index in gang.bundles):
                self._gangs[gang.id] = PlacementGroup(
                    gang.id, Strategy(gang.strategy), bundles, locality
                )

    def _counted(self, counts: Counts) -> tuple[Request, ...]:
        return tuple(Request(self._bundles[index], copies) for index, copies in counts)


def _selector(rules: Iterable[Rule]) -> Selector:
    return tuple(LabelRule(*rule) for rule in rules)


def _schedule(
    guesses: Sequence[Guess],
    floors: Sequence[tuple[float, tuple[Request, ...]]],
    first_nodes: Counter[str],
    simulation: Simulation,
) -> int:
    spec, ray, timeline = simulation.spec, simulation.ray, simulation.timeline
    room = spec.max_workers
    for name, hosts in first_nodes.items():
        if (kind := spec.node_types.get(name)) is not None:
            most = min(hosts, kind.max_workers, room) // kind.hosts_per_replica
            room -= len(simulation.provider.add(name, most))
    names: dict[tuple[JobKind, Bundle], str] = {}

    def submit(guess: Guess) -> None:
        key = guess.work.kind, guess.work.bundles[0]
        if key not in names:
            names[key] = name_by_shape(*key)
        job = ray.submit(replace(guess.work, duration_s=guess.length_s, name=names[key]))
        if guess.start_s is None and guess.end_s is not None:
            timeline.at(simulation.start_s + guess.end_s, ray.end, job)

    for guess in guesses:
        timeline.after(guess.submit_s, submit, guess)
    for after_s, floor in floors:
        timeline.after(after_s, ray.request_resources, floor)
    return len(guesses)
