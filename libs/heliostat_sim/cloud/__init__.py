"""A simulated provider, with boot times, shortages and pre-emptions.

Machines are billed by the second, and calls take no time. A lost machine is not replaced, even for
a KubeRay config. Lowering a type's capacity takes no running machine away.
"""
