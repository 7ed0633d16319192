"""The error for a name that stands for nothing, with the names that may have been meant."""

import asyncio
import difflib
from collections.abc import Iterable

from heliostat.errors import NotFoundError
from heliostat.planner.explain.holders import short
from heliostat_autoscaler.explain.state_reader import StateReader

MAX_NAMED = 20


async def not_found(
    subject: str, node_types: Iterable[str], state: StateReader, warnings: Iterable[str]
) -> NotFoundError:
    everything, types = await state.holders(), list(node_types)
    holders = everything.holders if everything else ()
    names = {n for x in holders for n in (x.name, x.app, x.job.name if x.job else "")}
    known = sorted({short(each) for each in (*names, *types) if each})
    close = await asyncio.to_thread(difflib.get_close_matches, short(subject), known)
    kinds = "node, instance, node type or decision"
    if not state.problem:
        kinds = "node, instance, node type, job, live actor, placement group, Serve app or decision"
    parts = [f"{short(subject)!r} is no {kinds} that Heliostat knows"]
    if close:
        parts.append(
            f"similar names are {', '.join(map(repr, close))}"
            if close[1:]
            else f"a similar name is {close[0]!r}"
        )
    elif not state.problem:
        parts.append("only `heliostat cost --by job` knows the jobs of an earlier Ray cluster")
    listed = ", ".join(types[:MAX_NAMED]) + (", ..." if types[MAX_NAMED:] else "")
    parts.append(f"the node types are: {listed or 'none'}")
    parts += [state.problem] if state.problem else state.warnings
    return NotFoundError("; ".join([*parts, *warnings]))
