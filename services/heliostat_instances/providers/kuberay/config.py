"""The config that a live RayCluster holds."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from heliostat.config.diagnostics import Config, DiagnosticCode
from heliostat.config.fields import MAX_SECONDS
from heliostat.config.followed_files import FollowedFiles
from heliostat.config.kuberay.operator import STOPS_THE_OPERATOR
from heliostat.config.kuberay.policy import manifest_policies
from heliostat.config.loading import cluster_config_with_policy, policy_variable
from heliostat.config.parsing.document import Document, read_text
from heliostat.config.policy import PolicyFile
from heliostat.disk import StateFile
from heliostat.errors import InvalidInputError
from heliostat.providers import KUBERAY_PROVIDER, empty_spec
from heliostat_instances.config_sources import Deliver

GOOD_POLICY_FILE = "last-good-policy.yaml"


class RayClusterConfig:
    """The provider shows it each RayCluster first, so a spec is never older than an observation."""

    def __init__(self, namespace: str, name: str, policy: Path | None = None) -> None:
        self.namespace, self.name = namespace, name
        self.initial = Config(empty_spec(name, KUBERAY_PROVIDER, namespace))
        self.check_uid: Callable[[str], None] = lambda uid: None
        """It sees the uid of each RayCluster first, and raises if that is another cluster's."""
        self._policy_path = policy
        self._variable = policy_variable()
        self._files = FollowedFiles([policy]) if policy else None
        self._policy_text = self._files.first_texts[0] if self._files else None
        if self._policy_text is not None:
            Document.parse(self._policy_text, str(policy)).validate(PolicyFile)
        self._deliver: Deliver = lambda outcome: None
        self._stored: Mapping[str, Any] | None = None
        self._seen: object = None
        self._impairment = ""
        self._faults_since: dict[str, int] = {}
        self._good_text: str | None = None
        self._good_file: StateFile | None = None

    def keep_policy_in(self, state_dir: Path) -> None:
        """Otherwise a typo in the policy would stop all scaling at the next restart."""
        self._good_file = StateFile(state_dir / GOOD_POLICY_FILE)
        with contextlib.suppress(InvalidInputError):
            self._good_text = read_text(self._good_file.path)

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
            if self._stored is not None:
                self.see(self._stored)

    def see(self, stored: Mapping[str, Any]) -> str:
        """Returns why the operator will not act on this RayCluster, if it will not.

        Raises if there has never been a good config, since all demand would seem infeasible.
        """
        self.check_uid(stored["metadata"]["uid"])
        document = Document(f"RayCluster {self.namespace}/{self.name}", dict(stored), None)
        # An edit of the annotations or labels does not change the generation.
        fields = ("uid", "generation", "annotations", "labels")
        key = *map(stored["metadata"].get, fields), _reconciled(stored)
        if key == self._seen:
            return self._impairment
        try:
            text, given = self._policy_text, None
            if text is not None:
                given = Document.parse(text, str(self._policy_path))
            self._take(cluster_config_with_policy(document, given, self._variable), stored)
            if text is None:
                own, _ = manifest_policies(document, self._variable)
                text = own[0].at.data if own else ""
            self._remember(text)
        except InvalidInputError as error:
            if self._good_text is None:
                raise
            # A mistake in the policy must not keep changes to the groups from being followed.
            good = Document.parse(self._good_text, "the last good policy")
            config = cluster_config_with_policy(document, good)
            remarks = [
                each.sentence for each in config.diagnostics if each.code is DiagnosticCode.POLICY
            ]
            warnings = tuple(each for each in config.warnings if each not in remarks)
            self._take(replace(config, warnings=warnings), stored)
            self._deliver(error)
        self._stored, self._seen = stored, key
        return self._impairment

    def _take(self, config: Config, stored: Mapping[str, Any]) -> None:
        faults = [
            each.sentence for each in config.diagnostics if STOPS_THE_OPERATOR in each.message
        ]
        generation = stored["metadata"]["generation"]
        self._faults_since = {each: self._faults_since.get(each, generation) for each in faults}
        # An older operator has fewer rules, and shows that by working on a spec with the fault.
        faults = [each for each in faults if self._faults_since[each] > _reconciled(stored)]
        self._impairment = ""
        if faults:
            self._impairment = (
                f"no node is drained, since KubeRay could not replace it: {faults[0]}"
            )
            # A pod that does not come then says nothing about its type.
            policy = replace(
                config.spec.policy, max_concurrent_drains=0, capacity_deadline_s=MAX_SECONDS
            )
            config = replace(config, spec=replace(config.spec, policy=policy))
        self._deliver(config)

    def _remember(self, text: str) -> None:
        if text != self._good_text and self._good_file is not None:
            self._good_file.store(text.encode())
        self._good_text = text


def _reconciled(stored: Mapping[str, Any]) -> int:
    return int((stored.get("status") or {}).get("observedGeneration", 0))
