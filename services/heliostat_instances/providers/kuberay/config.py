"""The config that a live RayCluster holds."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from heliostat.config.document import Document
from heliostat.config.kuberay.cluster import embedded_policy, policy_annotation
from heliostat.config.loading import cluster_config_with_policy
from heliostat.config.policy import PolicyFile
from heliostat.config.result import Code, Config
from heliostat.errors import InvalidInputError
from heliostat.model.spec import KUBERAY_PROVIDER, ClusterSpec
from heliostat_instances.config_sources import Deliver, FollowedFiles


class RayClusterConfig:
    """The provider shows it each RayCluster first, so a spec is never older than an observation."""

    def __init__(self, namespace: str, name: str, policy: Path | None = None) -> None:
        self.namespace, self.name = namespace, name
        self.initial = Config(ClusterSpec(name, KUBERAY_PROVIDER))
        self._policy_path = policy
        self._files = FollowedFiles([policy]) if policy else None
        self._policy_text = self._files.first_texts[0] if self._files else None
        if self._policy_text is not None:
            Document.parse(self._policy_text, str(policy)).validate(PolicyFile)
        self._deliver: Deliver = lambda outcome: None
        self._stored: Mapping[str, Any] = {}
        self._seen: object = None
        self._good_policy: Document | None = None

    async def follow(self, deliver: Deliver) -> None:
        self._deliver = deliver
        if self._files is None:
            await asyncio.Event().wait()
            return
        async for texts in self._files.changes():
            if isinstance(texts, InvalidInputError):
                deliver(texts)
                continue
            self._policy_text, self._seen = texts[0], None
            if self._good_policy is not None:
                self.see(self._stored)

    def see(self, stored: Mapping[str, Any]) -> None:
        """Raises if there has never been a good config, since all demand would seem infeasible."""
        document = Document(f"RayCluster {self.namespace}/{self.name}", dict(stored), None)
        meta, annotation = stored["metadata"], policy_annotation(document).data
        if (key := (meta["uid"], meta["generation"], annotation)) == self._seen:
            return
        try:
            policy = self._policy(document)
            config = cluster_config_with_policy(document, policy if self._files else None)
        except InvalidInputError as error:
            if self._good_policy is None:
                raise
            # A mistake in the policy must not keep changes to the groups from being followed.
            config = cluster_config_with_policy(document, self._good_policy)
            kept = [each.sentence for each in config.diagnostics if each.code is Code.POLICY]
            warnings = tuple(each for each in config.warnings if each not in kept)
            self._deliver(replace(config, warnings=warnings))
            self._deliver(error)
        else:
            self._good_policy = policy
            self._deliver(config)
        self._stored, self._seen = stored, key

    def _policy(self, document: Document) -> Document:
        if self._policy_text is not None:
            return Document.parse(self._policy_text, str(self._policy_path))
        return embedded_policy(document) or Document("the default policy", None, None)
