"""The user's `minReplicas` outlasts Heliostat's short changes to it."""

import pytest

from heliostat_instances.providers.kuberay.min_replicas import ANNOTATION, as_the_user_wrote
from tests.kubernetes.manifests import group, ray_cluster


@pytest.mark.parametrize(
    ("annotation", "stored", "own"),
    [
        ('{"gpu": [2, 0]}', 0, 2),
        ('{"gpu": [2, 0]}', 5, 5),
        ('{"other": [2, 0]}', 0, 0),
        ('{"gpu": "edited"}', 1, 1),
    ],
)
def test_value_is_put_back_unless_it_was_edited_since(annotation, stored, own):
    cluster = ray_cluster("ray", group("gpu", minReplicas=stored))
    cluster["metadata"]["annotations"][ANNOTATION] = annotation
    assert as_the_user_wrote(cluster) == ray_cluster("ray", group("gpu", minReplicas=own))
