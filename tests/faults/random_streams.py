"""What befalls each call. A seed turns on only some kinds of fault, so that each gets far."""

from typing import NamedTuple

from heliostat_sim.random_streams import stream

HOP_S = 0.003
TURNS = 16

_READ = ("fails", "slow", "reply lost")
_WRITE = (*_READ, "duplicated", "duplicated late", "arrives after the caller gave up")
# With the chance that each kind strikes a call. Writes are few, so they are struck more often.
LINKS = {
    "provider write": (0.2, _WRITE),
    "plan": (0.2, _WRITE),
    "drain": (0.2, _WRITE),
    "claim": (0.04, _WRITE),
    "gcs write": (0.03, _WRITE),
    "provider read": (0.03, _READ),
    "snapshot": (0.015, _READ),
    "fleet": (0.02, _READ),
    "gcs read": (0.008, _READ),
    "other": (0.03, _READ),
}
RATES = {f"{link}: {kind}": rate for link, (rate, kinds) in LINKS.items() for kind in kinds} | {
    "provider write: half applied": 0.4,
    "drain: work lands first": 0.4,
    "cancellation: the machine starts first": 0.6,
    "watch: silent": 0.2,
}


class Fate(NamedTuple):
    """All times count from the call, but for `back_s`."""

    arrives: bool = True
    there_s: float = HOP_S
    back_s: float | None = 0.0
    """How long the reply takes, if it comes."""
    breaks_s: float | None = None
    """When the caller gets an error. With no reply and no error, it waits for its deadline."""
    again_s: float | None = None


SOUND = Fate()


class Chance:
    def __init__(self, seed, trace, timeline):
        self.active = True
        self.last_arrival_s = 0.0
        self._timeline = timeline
        self._random = random = stream(seed, "calls")
        self._trace = trace
        share = random.choice((0.0, 0.1, 0.25, 0.25, 0.5))
        self._rates = {name: rate for name, rate in RATES.items() if random.random() < share}
        # Seeds that follow each other take turns, so that a few of them have every kind.
        self._rates |= dict(list(RATES.items())[seed % TURNS :: TURNS])
        self._kinds = {
            link: [kind for kind in kinds if f"{link}: {kind}" in self._rates]
            for link, (_, kinds) in LINKS.items()
        }

    def strikes(self, name, *detail):
        if self.active and name in self._rates and self._random.random() < self._rates[name]:
            self._trace.note(name, *detail)
            return True
        return False

    def fate(self, link, caller, timeout_s):
        for kind in self._kinds[link]:
            if self.strikes(f"{link}: {kind}", caller.name):
                fate = self._fate(kind, timeout_s)
                self.expect(max(fate.there_s, fate.again_s or 0))
                return fate
        return SOUND

    def expect(self, delay_s):
        """Note that a fault has yet to have its effect."""
        self.last_arrival_s = max(self.last_arrival_s, self._timeline.now_s + delay_s)

    def _fate(self, kind, timeout_s):
        random = self._random
        wait_s = random.uniform(0.05, random.choice((1, 4, 12)))
        breaks_s = None if random.random() < 0.15 else random.uniform(2 * HOP_S, 0.3)
        match kind:
            case "fails":
                return Fate(arrives=False, breaks_s=breaks_s)
            case "slow":
                return random.choice((Fate(there_s=wait_s), Fate(back_s=wait_s)))
            case "reply lost":
                return Fate(back_s=None, breaks_s=breaks_s)
            case "duplicated":
                return Fate(again_s=HOP_S * random.choice((1, 2, 5)))
            case "duplicated late":
                return Fate(again_s=2 * wait_s)
        return Fate(there_s=(breaks_s or timeout_s) + wait_s, breaks_s=breaks_s)
