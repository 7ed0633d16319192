"""Placeholders: tiny placement groups that keep a draining node up for its last task's result.

A draining raylet exits as soon as it counts as idle, but it measures its object store only every
100 ms. So it exits under a large result that its last task has just stored. A node that holds a
placement group's bundle is never idle, so we put one there before the drain, and remove it once the
node holds nothing else.

A placeholder is known by its id alone. Nothing about it is stored, so a restart loses nothing.

While no state service runs, the node stays up. Placeholders were not tried on Ray 2.47.
"""
