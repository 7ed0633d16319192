"""Tells the actors and drivers that Ray starts for its own use from those of its users."""

from heliostat.api.ray.v1.gcs_pb2 import ActorTableData, JobTableData

_INTERNAL = "_ray_internal_"
# This actor runs a submitted job's command, from the submission until the job has ended. The rest
# of its name is the submission id.
SUPERVISOR_PREFIX = f"{_INTERNAL}job_actor_"
# Ray Data, Ray Train and Ray's LLM libraries leave detached actors in these namespaces, for their
# statistics and bookkeeping. They would keep every cluster that has once used such a library.
_LIBRARY_NAMESPACES = frozenset(
    {
        "ActorLocationTracker",
        "AutoscalingCoordinator",
        "AutoscalingRequester",
        "DataUsageCollectionActor",
        "_dataset_stats_actor",
        "_dataset_stats_summary_actor",
        "_train_state_actor",
        "llm_batch_telemetry",
        "llm_serve_telemetry",
        "ray_data_shuffle_disk",
    }
)
# Ray Train and Ray Data create these in the job's own namespace.
_LIBRARY_CLASSES = frozenset({"PlacementGroupCleaner", "_MemActor"})


def is_librarys(actor: ActorTableData) -> bool:
    """Whether one of Ray's libraries, other than Serve, keeps this actor for its bookkeeping."""
    return actor.ray_namespace in _LIBRARY_NAMESPACES or actor.class_name in _LIBRARY_CLASSES


def is_dashboards(job: JobTableData) -> bool:
    """Ray's dashboard connects as a driver, to submit jobs and to deploy Serve applications."""
    return job.config.ray_namespace.startswith(_INTERNAL)
