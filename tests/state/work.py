"""Puts jobs, actors, placement groups and tasks in the stand-in GCS, in the form that Ray gives.

    job = add_job(gcs, "train-7", ended_s=time.time() - 3600, team="vision")
    add_actor(gcs, job, WORKER, {"GPU": 0.1}, name="embedder", detached=True)

Work that is placed takes its resources from the node, if the node has them. Every record carries
`SECRET` where Ray's would carry a runtime environment or an entry point. The state service reads
the GCS at most once a second, so wait for a change to show.
"""

import json
import os
import pickle
import time
from types import SimpleNamespace

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1 import gcs_pb2
from heliostat.api.ray.v1.gcs_pb2 import TaskStateUpdate
from tests.state.stand_in import HEAD

SECRET = "hunter2-planted"
_Actor = gcs_pb2.ActorTableData


def add_job(gcs, name="", *, on=HEAD, started_s=None, ended_s=None, namespace="app", **metadata):
    """`name` is its submission id. It has a driver on the node `on` until it ends."""
    job = gcs_pb2.JobTableData(
        job_id=(len(gcs.jobs) + 1).to_bytes(4, "little"),
        start_time=_ms(started_s or ended_s),
        driver_address={"node_id": on, "worker_id": os.urandom(28)},
        config={"ray_namespace": namespace, "metadata": {"token": SECRET, **metadata}},
    )
    if name:
        job.config.metadata["job_submission_id"] = name
    if ended_s is not None:
        end_job(job, ended_s)
    gcs.jobs.append(_with_secret(job, 9))
    gcs.tasks.append(
        gcs_pb2.TaskEvents(
            task_info={"type": gcs_pb2.DRIVER_TASK, "job_id": job.job_id},
            state_updates={
                "state_ts_ns": {
                    TaskStateUpdate.FINISHED if job.is_dead else TaskStateUpdate.RUNNING: 1
                }
            },
        )
    )
    return job


def end_job(job, ended_s=None):
    job.is_dead, job.end_time = True, _ms(ended_s)


def add_actor(
    gcs,
    job,
    on,
    resources=None,
    *,
    name="",
    class_name="Worker",
    detached=False,
    namespace=None,
    owner=None,
    group=None,
    since_s=None,
):
    """With `on=None` it waits. `owner` is the actor that created it, if the driver did not."""
    actor = _Actor(
        actor_id=os.urandom(12) + job.job_id,
        job_id=job.job_id,
        state=_Actor.ALIVE if on else _Actor.PENDING_CREATION,
        address={"node_id": on, "worker_id": os.urandom(28)} if on else {"node_id": HEAD},
        owner_address=owner.address if owner else job.driver_address,
        is_detached=detached,
        name=name,
        ray_namespace=namespace or job.config.ray_namespace,
        class_name=class_name,
        start_time=_ms(since_s) if on else 0,
        required_resources=_take(gcs, on, resources, group),
        placement_group_id=group and group.placement_group_id,
    )
    gcs.actors.append(_with_secret(actor, 22))
    state = "FINISHED" if on else "PENDING_NODE_ASSIGNMENT"
    _add_event(gcs, job, state, since_s, type="ACTOR_CREATION_TASK", actor_id=actor.actor_id)
    return actor


def kill_actor(gcs, actor):
    actor.state = _Actor.DEAD
    _change_free(gcs, actor.address.node_id, actor.required_resources, +1)


def add_replica(gcs, job, on, resources, *, app, deployment="Model", **more):
    return add_actor(
        gcs,
        job,
        on,
        resources,
        name=f"SERVE_REPLICA::{app}#{deployment}#{os.urandom(4).hex()}",
        class_name=f"ServeReplica:{app}:{deployment}",
        detached=True,
        namespace="serve",
        **more,
    )


def save_serve_checkpoint(gcs, deployers, *, from_config=(), namespace="app"):
    """`deployers` has the job that Serve wrote down for each application."""
    apps = {
        app: SimpleNamespace(
            deployment_infos={
                name: SimpleNamespace(
                    replica_config=SimpleNamespace(init_args=(SECRET, [1.5, {2}], b"code")),
                    deployer_job_id=job.job_id.hex(),
                )
                for name in ("Model", "Ingress")
            },
            code_version="5f1c" if app in from_config else None,
        )
        for app, job in deployers.items()
    }
    key = f"ray-serve-{namespace}-serve-application-state-checkpoint".encode(), b"serve"
    gcs.store[key] = pickle.dumps(apps, protocol=5)
    return key


def add_supervisor(gcs, submission_id, on, resources=None, **metadata):
    """The actor that runs a submitted job's entry point. The dashboard's job creates it."""
    record = {"entrypoint": SECRET, "metadata": {"token": SECRET, **metadata}}
    key = f"_ray_internal_job_info_{submission_id}".encode()
    gcs.store[key, b"job"] = json.dumps(record).encode()
    return add_actor(
        gcs,
        add_job(gcs, namespace="_ray_internal_dashboard"),
        on,
        resources,
        name=f"_ray_internal_job_actor_{submission_id}",
        class_name="JobSupervisor",
        detached=True,
        namespace="SUPERVISOR_ACTOR_RAY_NAMESPACE",
    )


def add_group(gcs, job, bundles, *, name="", detached=False, creator=None, since_s=None):
    """`bundles` is pairs of a node's id and resources. A bundle with None for its node waits."""
    group_id = os.urandom(14) + job.job_id
    waiting = [{"resources_bundle": resources} for on, resources in bundles if on is None]
    group = gcs.groups[group_id] = ray_pb.PlacementGroupTableData(
        placement_group_id=group_id,
        name=name,
        state="PENDING" if waiting else "CREATED",
        creator_job_id=job.job_id,
        creator_actor_id=creator.actor_id if creator else b"\xff" * 16,
        is_detached=detached,
        ray_namespace=job.config.ray_namespace,
        placement_group_creation_timestamp_ms=_ms(since_s),
        placement_group_final_bundle_placement_timestamp_ms=0 if waiting else _ms(since_s),
    )
    if waiting:
        details = f"{group_id.hex()}:PACK|PENDING"
        gcs.state.pending_gang_resource_requests.add(details=details, requests=waiting)
    for index, (on, resources) in enumerate(bundles):
        group.bundles.add(node_id=on, unit_resources=_take(gcs, on, resources, None))
        for host in (each for each in gcs.state.node_states if each.node_id == on):
            host.dynamic_labels[f"_PG_{group_id.hex()}"] = ""
            for added, amount in _in_group({**resources, "bundle": 1000}, group, index).items():
                host.total_resources[added] += amount
                host.available_resources[added] += amount
    return group


def add_task(gcs, job, on, resources, *, function="work", parent=None, group=None, since_s=None):
    """With `on=None` it waits. `parent` is the actor or task that submitted it."""
    parent_id = b"\xff" * 20 + job.job_id
    if parent is not None:
        parent_id = (
            os.urandom(8) + parent.actor_id if isinstance(parent, _Actor) else parent.task_id
        )
    task = _add_event(
        gcs,
        job,
        "SUBMITTED_TO_WORKER" if on else "PENDING_NODE_ASSIGNMENT",
        since_s,
        func_or_class_name=function,
        parent_task_id=parent_id,
        required_resources=_take(gcs, on, resources, group),
        placement_group_id=group and group.placement_group_id,
    )
    if on:
        task.state_updates.node_id, task.state_updates.worker_id = on, os.urandom(28)
    return task


def add_call(gcs, actor, time_s, state="FINISHED"):
    """A call of one of the actor's methods, which reached `state` at that time."""
    return _add_event(gcs, actor, state, time_s, type="ACTOR_TASK", actor_id=actor.actor_id)


def give_up(call, time_s, cause="WORKER_DIED"):
    """Marks a call as failed, as the GCS does once its caller's job has ended."""
    call.state_updates.state_ts_ns[TaskStateUpdate.FAILED] = _ms(time_s) * 10**6
    call.state_updates.error_info.error_type = cause


def finish_tasks(gcs, job, count, *, keep=None, group=None):
    """Then the GCS drops its oldest finished tasks, until it has only `keep` of them."""
    for _ in range(count):
        _add_event(
            gcs, job, "FINISHED", None, placement_group_id=group and group.placement_group_id
        )
    finished = [x for x in gcs.tasks if TaskStateUpdate.FINISHED in x.state_updates.state_ts_ns]
    dropped = set(map(id, finished[:-keep] if keep else ()))
    gcs.tasks = [each for each in gcs.tasks if id(each) not in dropped]
    gcs.dropped_tasks += len(dropped)


def _add_event(gcs, job, state, time_s, **info):
    event = gcs_pb2.TaskEvents(
        task_id=os.urandom(8) + info.get("actor_id", b"\xff" * 12 + job.job_id),
        task_info={"job_id": job.job_id, **info},
        state_updates={
            "state_ts_ns": {TaskStateUpdate.TaskStatus.Value(state): _ms(time_s) * 10**6}
        },
    )
    _with_secret(event.task_info, 27)
    gcs.tasks.append(event)
    return event


def _take(gcs, on, resources, group):
    """Returns the resources as Ray names them."""
    asked = _in_group({**(resources or {}), "bundle": 0.001}, group, 0) if group else resources
    _change_free(gcs, on, asked or {}, -1)
    return asked


def _change_free(gcs, node_id, resources, sign):
    for host in (each for each in gcs.state.node_states if each.node_id == node_id):
        for name in resources.keys() & host.total_resources.keys():
            free = round(host.available_resources[name] + sign * resources[name], 4)
            host.available_resources[name] = min(max(free, 0), host.total_resources[name])


def _in_group(resources, group, index):
    return {
        f"{name}_group_{part}{group.placement_group_id.hex()}": amount
        for name, amount in resources.items()
        for part in ("", f"{index}_")
    }


def _with_secret(message, field_number):
    """In a field that Ray has and our copy of the message does not declare."""
    tag = field_number << 3 | 2
    start = bytes([tag] if tag < 128 else [tag & 127 | 128, tag >> 7])
    message.MergeFromString(start + bytes([len(SECRET)]) + SECRET.encode())
    return message


def _ms(time_s):
    return round(1000 * (time.time() if time_s is None else time_s))
