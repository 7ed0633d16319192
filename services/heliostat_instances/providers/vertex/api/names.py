"""Vertex AI's resource names. Their parts come from RPCs and end up in host names and paths."""

import re

from heliostat.config.parsing.document import shown
from heliostat.errors import InvalidInputError
from heliostat_instances.providers.vertex.spec.offers import ID, ID_RULE, PROJECT

_LOCATION = re.compile(r"[a-z]{2,20}(-[a-z]{1,20}){1,2}[0-9]{1,2}")


def check_location(location: str) -> None:
    if not location:
        raise InvalidInputError("Vertex AI needs a location: give a region such as us-central1")
    if not _LOCATION.fullmatch(location):
        raise InvalidInputError(
            f"the location {shown(location)} is not a region, such as us-central1"
        )


def check_project(project: str) -> None:
    if not project:
        raise InvalidInputError("Vertex AI needs a project: give its id or its number")
    if not PROJECT.fullmatch(project):
        raise InvalidInputError(
            f"the project {shown(project)} is neither an id, such as my-project, nor a number"
        )


def parent_name(project: str, location: str) -> str:
    check_project(project)
    check_location(location)
    return f"projects/{project}/locations/{location}"


def resource_name(project: str, location: str, cluster: str) -> str:
    parent = parent_name(project, location)
    if not ID.fullmatch(cluster):
        raise InvalidInputError(f"a cluster's name {ID_RULE}, not {shown(cluster)}")
    return f"{parent}/persistentResources/{cluster}"
