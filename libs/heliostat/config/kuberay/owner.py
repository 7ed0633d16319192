"""The RayJob or RayService for which the operator made a RayCluster."""

from heliostat.config.parsing.document import Document

ORIGIN_KIND_LABEL = "ray.io/originated-from-crd"
ORIGIN_NAME_LABEL = "ray.io/originated-from-cr-name"


def owner_of(document: Document) -> tuple[str, str]:
    """Its kind and name, or two empty texts.

    The operator sets both an owner reference and two labels. Only the labels are left after
    `kubectl delete --cascade=orphan`.
    """
    metadata = document.part("metadata")
    marks = [
        (each.part("kind").data, each.part("name").data)
        for each in metadata.part("ownerReferences").entries()
    ]
    labels = metadata.part("labels")
    marks.append((labels.part(ORIGIN_KIND_LABEL).data, labels.part(ORIGIN_NAME_LABEL).data))
    for kind, name in marks:
        if kind in ("RayJob", "RayService") and isinstance(name, str) and name.isprintable():
            return kind, name
    return "", ""
