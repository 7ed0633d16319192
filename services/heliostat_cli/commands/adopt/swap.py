"""The steps of a swap: check, test the image, change the RayCluster, change the pod, and wait.

Wherever the command is interrupted, the sidecar has either the earlier image or one that passed the
test. Each step starts from what the cluster shows, so running the command again finishes it.

Adopting takes about a minute. Ray's autoscaler ignores SIGTERM, so it runs on for the pod's grace
period, and Heliostat then waits to be sure that it has gone. `unadopt` first waits until Heliostat
is removing no node, since Ray's autoscaler would never remove one that is closed to new work. The
GCS discards the first reports of a restarted v2 autoscaler, so `ray status` then lags for a time.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

from heliostat.errors import (
    HeliostatError,
    InvalidInputError,
    NotFoundError,
    RefusedError,
    StaleError,
    UnavailableError,
)
from heliostat.kubernetes.client import connect_as_user
from heliostat.model.reason import counted, duration
from heliostat.words.text import plain
from heliostat_cli.commands.adopt import image_test_pod, refusals, sidecar
from heliostat_cli.commands.adopt.api import ClusterApi, polling
from heliostat_cli.commands.adopt.cluster import Cluster, HeadPod, Record, Setting, in_words
from heliostat_cli.commands.adopt.refusals import FIELD
from heliostat_instances.providers.kuberay.pods import CANCELLED_SUFFIX

T = TypeVar("T")

# A kubelet's delay between restarts of one image. It doubles, and is forgotten after a long run.
FIRST_BACKOFF_S = 10.0
_LONGEST_BACKOFF_S = 300.0
_BACKOFF_FORGOTTEN_S = 900.0
_WRITE_ATTEMPTS = 20


class Request(NamedTuple):
    to_heliostat: bool
    image: str | None
    dry_run: bool
    waits_for_drains: bool
    timeout_s: float


class _Target(NamedTuple):
    setting: Setting
    pod_image: str


class _InterferenceError(HeliostatError):
    """Someone else has changed what the swap changes, and their change is left alone."""


def run_swap(namespace: str, name: str, context: str | None, request: Request) -> None:
    client = connect_as_user(context)
    swap = Swap(ClusterApi(client, namespace, name), request)

    async def run() -> None:
        async with client:
            await swap.run()

    try:
        _say(f"Checking RayCluster {namespace}/{name} in context {client.config.context_name}")
        asyncio.run(run())
    except KeyboardInterrupt:
        raise HeliostatError(f"interrupted. {swap.outcome}") from None
    except HeliostatError as error:
        raise type(error)(f"{error}. {swap.outcome}") from error


class Swap:
    def __init__(self, api: ClusterApi, request: Request) -> None:
        self.outcome = "Nothing was changed"
        """What to tell the user if the command ends here."""
        self._api, self._request = api, request
        self._timeout_s = request.timeout_s
        self._name = _autoscaler(request.to_heliostat)

    async def run(self) -> None:
        cluster = await self._checked_cluster()
        head, before = cluster.heads[0], cluster.setting
        was_heliostat = await sidecar.runs_heliostat(self._api, head) if head.runs() else None
        target = await self._target(cluster, was_heliostat)
        _refuse(self._refusals(cluster, target, was_heliostat))
        self._describe(cluster, target)
        images = await self._admit(cluster, target)
        if self._request.dry_run:
            await self._end_dry_run(head, images, was_heliostat)
            return
        for image in images:
            await self._test(head, image)
        if target.pod_image != head.image:
            await _wait_out_backoff(head)
            if was_heliostat and self._request.waits_for_drains:
                await self._wait_for_drains(head)
        self.outcome = "The change may be half made. Run the same command again to finish it"
        try:
            await self._set_resource(head, before, target.setting, was_heliostat)
            swapped = await self._set_sidecar(head, target.pod_image)
        except (RefusedError, InvalidInputError, _InterferenceError):
            await self._restore_resource(before, target.setting)
            raise
        self.outcome = "The change is made. Run the same command again to see whether it works"
        _say(f"Waiting until {self._name} scales the cluster")
        if problem := await self._wait_until_scaling(swapped, self._request.to_heliostat):
            if swapped.image == head.image:
                other = "unadopt" if self._request.to_heliostat else "adopt"
                self.outcome = (
                    "The head pod had this image already, so it was left as it is. "
                    f"`heliostat {other}` changes to the other autoscaler"
                )
            else:
                await self._roll_back(before, target, head, swapped, was_heliostat)
            raise HeliostatError(f"{self._name} does not scale {self._api}: {problem}")
        if self._request.to_heliostat:
            await self._mention_pause(swapped)
        else:
            await self._start_cancelled_pods()
        _say(f"{self._name} scales {self._api}. No pod was restarted.")

    async def _checked_cluster(self) -> Cluster:
        if missing := await self._api.missing_permissions():
            raise RefusedError(
                f"you need these permissions in namespace {self._api.namespace}: "
                + ", ".join(missing)
            )
        cluster = await self._api.read()
        _refuse(refusals.against_any_swap(cluster))
        if (head := cluster.heads[0]).is_being_swapped:
            _say("An earlier swap is under way. Waiting for the kubelet to finish it")
            async for _ in polling(_grace_s(head) + self._timeout_s):
                if not (await self._reread(head)).is_being_swapped:
                    return await self._checked_cluster()
            raise UnavailableError(f"the kubelet of node {head.spec['nodeName']} has not acted")
        return cluster

    async def _target(self, cluster: Cluster, runs_heliostat: bool | None) -> _Target:
        head, now, image = cluster.heads[0], cluster.setting, self._request.image
        rays = now._replace(record=None)
        if await self._spec_names_heliostat(cluster, runs_heliostat):
            # Without a record, someone set the image by hand.
            record = now.record or Record("")
            rays = Setting(record.previous_image, record.had_autoscaler_options, None)
        if image is None:
            stays = runs_heliostat is False
            return _Target(rays, head.image if stays else rays.image or head.ray["image"])
        if not self._request.to_heliostat:
            return _Target(Setting(image, True, None), image)
        return _Target(Setting(image, True, Record(image, rays.image, rays.has_options)), image)

    async def _spec_names_heliostat(self, cluster: Cluster, runs_heliostat: bool | None) -> bool:
        head, (image, _, record) = cluster.heads[0], cluster.setting
        if image is None:
            return False
        if image == self._request.image:
            return self._request.to_heliostat
        if record is not None and image in (record.adopted_image, record.previous_image):
            return image == record.adopted_image
        if image == head.image and runs_heliostat is not None:
            return runs_heliostat
        # The field was edited after the head pod was made, so only the image itself can tell.
        if self._request.dry_run:
            return "heliostat" in image
        _say(f"Finding out which autoscaler {image} holds")
        try:
            return await image_test_pod.is_heliostat(self._api, head, image, self._timeout_s)
        except image_test_pod.ImageFailsError as error:
            _say(f"Warning: {error}. That image will not be put back.")
            return True

    def _refusals(self, cluster: Cluster, target: _Target, was_heliostat: bool | None) -> list[str]:
        found: list[str] = []
        if target.setting[:2] != cluster.setting[:2]:
            found += refusals.against_changing_the_spec(cluster)
        if self._request.to_heliostat:
            found += refusals.against_heliostat(cluster)
        elif was_heliostat is not False:
            found += refusals.against_ray(cluster)
        return found

    def _describe(self, cluster: Cluster, target: _Target) -> None:
        head, old, new = cluster.heads[0], cluster.setting.image, target.setting.image
        for warning in refusals.heliostat_warnings(cluster) if self._request.to_heliostat else ():
            _say(f"Warning: {warning}")
        if old != new and (tool := refusals.deployment_tool(cluster.resource)):
            _say(
                f"Warning: {tool} manages this RayCluster, and can undo the change to {FIELD}. The "
                "next head pod would then have the earlier autoscaler. Make the same change in "
                f"the source that {tool} deploys."
            )
        _say(f"  {FIELD}: {_change(old, new)}")
        _say(f"  pod {head.name}, container autoscaler: {_change(head.image, target.pod_image)}")

    async def _admit(self, cluster: Cluster, target: _Target) -> list[str]:
        """Has the API server and its webhooks judge both writes. Returns the images to test."""
        head, image = cluster.heads[0], target.setting.image

        async def resource() -> None:
            await self._api.set_resource(
                (await self._api.read()).resource, target.setting, dry_run=True
            )

        async def pod() -> HeadPod:
            return await self._api.set_sidecar(
                await self._reread(head), target.pod_image, dry_run=True
            )

        if target.setting != cluster.setting:
            await _retried(resource)
        if target.pod_image != head.image:
            # A webhook may point it at a mirror.
            return [(await _retried(pod)).image]
        return [image] if image and image != cluster.setting.image else []

    async def _end_dry_run(self, head: HeadPod, images: list[str], heliostat: bool | None) -> None:
        for image in images:
            await image_test_pod.admitted_pod(self._api, head, image, self._timeout_s)
            _say(f"It would first test {image} in a pod on node {head.spec['nodeName']}.")
        waits = heliostat and self._request.waits_for_drains
        if waits and (leaving := await self._leaving(head, pause=False)):
            _say(f"It would wait for {counted(leaving, 'node')} that Heliostat is removing.")
        _say("Dry run: nothing was changed.")

    async def _test(self, head: HeadPod, image: str) -> None:
        _say(f"Testing {image} in a pod on node {head.spec['nodeName']}")
        found = await image_test_pod.is_heliostat(self._api, head, image, self._timeout_s)
        if found != self._request.to_heliostat:
            raise RefusedError(f"{image} holds {_autoscaler(found)}, not {self._name}")

    async def _wait_for_drains(self, head: HeadPod) -> None:
        """Only Heliostat removes the placement group that keeps a closed node up."""
        leaving = 0
        async for _ in polling(self._timeout_s):
            earlier, leaving = leaving, await self._leaving(head, pause=True)
            if not leaving:
                return
            if not earlier:
                _say(f"Waiting for {counted(leaving, 'node')} that Heliostat is removing")
        raise RefusedError(
            f"Heliostat is still removing {counted(leaving, 'node')}, and Ray's autoscaler may "
            "never finish that. Try again later, or use --now and then remove any placement group "
            "named heliostat-drain-... once its node's work is done"
        )

    async def _leaving(self, head: HeadPod, *, pause: bool) -> int:
        """With `pause`, an answer of 0 holds until Heliostat is stopped."""
        try:
            status = await sidecar.heliostat_status(self._api, head)
            is_quiet = not any(each.leaving for each in status.node_types)
            if pause and is_quiet and not status.standing.HasField("pause"):
                await sidecar.pause_heliostat(self._api, head)
                status = await sidecar.heliostat_status(self._api, head)
        except UnavailableError as error:
            # A Heliostat that is broken is the best reason to go back.
            _say(f"Warning: it is not known whether Heliostat is removing nodes: {error}")
            return 0
        return sum(each.leaving for each in status.node_types)

    async def _set_resource(
        self, head: HeadPod, before: Setting, after: Setting, was_heliostat: bool | None
    ) -> None:
        async def attempt() -> None:
            # Minutes may have passed since the checks.
            cluster = await self._api.read()
            _refuse(refusals.against_any_swap(cluster))
            _refuse(self._refusals(cluster, _Target(after, ""), was_heliostat))
            if cluster.heads[0].uid != head.uid:
                raise _InterferenceError(f"head pod {head.name} has been replaced")
            if cluster.setting not in (before, after):
                raise _InterferenceError(f"someone else has changed {FIELD}")
            if cluster.setting != after:
                await self._api.set_resource(cluster.resource, after)

        await _retried(attempt)

    async def _restore_resource(self, before: Setting, written: Setting) -> None:
        async def attempt() -> None:
            if (cluster := await self._api.read()).setting == written != before:
                await self._api.set_resource(cluster.resource, before)

        await _retried(attempt)
        self.outcome = "Nothing was changed"

    async def _set_sidecar(self, head: HeadPod, image: str) -> HeadPod:
        async def attempt() -> HeadPod:
            now = await self._reread(head, image)
            return now if now.image == image else await self._api.set_sidecar(now, image)

        return await _retried(attempt)

    async def _reread(self, head: HeadPod, new_image: str = "") -> HeadPod:
        with contextlib.suppress(NotFoundError):
            now = HeadPod(await self._api.pod(head.name))
            if now.uid == head.uid and now.image not in (head.image, new_image):
                raise _InterferenceError(
                    f"someone else has given {head.name} the image {now.image}"
                )
            if now.uid == head.uid and "deletionTimestamp" not in now.manifest["metadata"]:
                return now
        raise _InterferenceError(f"someone has deleted head pod {head.name}")

    async def _wait_until_scaling(self, head: HeadPod, is_heliostat: bool) -> str:
        """Returns why it does not scale, if it does not. Raises if the API server stays away."""
        ask = sidecar.heliostat_problem if is_heliostat else sidecar.ray_problem
        problem, outage = "", None
        # Ray's autoscaler ignores SIGTERM, so the kubelet waits for the pod's whole grace period.
        async for _ in polling(_grace_s(head) * head.is_being_swapped + self._timeout_s):
            try:
                now, outage = await self._reread(head), None
            except UnavailableError as error:
                outage = error
                continue
            if now.final_exit:
                return f"its container ended ({now.final_exit})"
            if now.is_being_swapped:
                problem = "the kubelet has not replaced the container"
            elif not now.runs():
                state = now.status_of().get("state", {})
                problem = (
                    f"its container is not running ({', '.join(map(in_words, state.values()))})"
                )
            else:
                try:
                    problem = await ask(self._api, now)
                except HeliostatError as error:
                    problem = str(error)
                if not problem:
                    return ""
        if outage is not None:
            raise outage
        if problem != sidecar.RAY_IS_SILENT:
            return f"after {duration(self._timeout_s)}, {problem}"
        _say(f"Warning: {problem}, as happens when RAY_LOGGER_LEVEL is above info.")
        return ""

    async def _roll_back(
        self, before: Setting, target: _Target, old: HeadPod, new: HeadPod, heliostat: bool | None
    ) -> None:
        _say(f"{self._name} does not scale the cluster. Putting {old.image} back")
        await self._restore_resource(before, target.setting)
        self.outcome = f"The RayCluster is as it was, but the head pod may still have {new.image}"
        if (now := await self._reread(new)).final_exit:
            self.outcome = (
                "The RayCluster is as it was, but Kubernetes will not start the container again, "
                f"so nothing scales the cluster. Running work goes on; {refusals.NEW_HEAD}"
            )
            return
        if old.sidecar.get("imagePullPolicy") == "Always":
            # The kubelet pulls it anew, and a sidecar that runs is better than one that has ended.
            await image_test_pod.is_heliostat(self._api, now, old.image, self._timeout_s)
        await _wait_out_backoff(now)
        restored = await self._set_sidecar(new, old.image)
        self.outcome = f"The change is undone. The head pod has {old.image} again"
        if heliostat is None:
            return
        problem = await self._wait_until_scaling(restored, heliostat)
        self.outcome += (
            f", but it does not scale either: {problem}" if problem else ", and it scales"
        )
        if not heliostat:
            await self._start_cancelled_pods()

    async def _start_cancelled_pods(self) -> None:
        """Heliostat may have stopped between barring a pod's start and naming it for deletion."""
        cluster = await self._api.read()
        cancelled = {
            each["metadata"]["name"]
            for each in cluster.workers
            if each["spec"]["containers"][0]["image"].endswith(CANCELLED_SUFFIX)
        }
        await self._api.undo_cancel(sorted(cancelled - cluster.workers_to_delete))

    async def _mention_pause(self, head: HeadPod) -> None:
        with contextlib.suppress(HeliostatError):
            if hold := (await sidecar.heliostat_status(self._api, head)).standing.hold.message:
                _say(f"Warning: {hold}")


async def _wait_out_backoff(head: HeadPod) -> None:
    """Under `restartPolicy: Never`, a start that the kubelet puts off never happens.

    Swaps change the image each time, so at most every second restart was with the same one.
    """
    status = head.status_of()
    repeats = status.get("restartCount", 0) // 2
    if head.spec.get("restartPolicy") != "Never" or not head.runs() or not repeats:
        return
    began = datetime.fromisoformat(str(status["state"]["running"]["startedAt"]))
    # The node's clock may differ from ours, so a young container's age is not subtracted.
    if (datetime.now(UTC) - began).total_seconds() < _BACKOFF_FORGOTTEN_S:
        wait_s = min(FIRST_BACKOFF_S * 2 ** min(repeats - 1, 10), _LONGEST_BACKOFF_S)
        _say(f"Waiting {duration(wait_s)}, since a kubelet backs off from frequent restarts")
        await asyncio.sleep(wait_s)


async def _retried(attempt: Callable[[], Awaitable[T]]) -> T:
    """The autoscaler and the operator write to the same objects, which makes a patch stale."""
    for _ in range(_WRITE_ATTEMPTS - 1):
        with contextlib.suppress(StaleError):
            return await attempt()
    return await attempt()


def _refuse(reasons: Iterable[str]) -> None:
    if found := list(reasons):
        numbered = " ".join(f"({number}) {each}." for number, each in enumerate(found, 1))
        raise RefusedError(found[0] if len(found) == 1 else numbered.removesuffix("."))


def _grace_s(head: HeadPod) -> float:
    return float(head.spec.get("terminationGracePeriodSeconds", 0))


def _autoscaler(is_heliostat: bool) -> str:
    return "Heliostat" if is_heliostat else "Ray's autoscaler"


def _change(old: str | None, new: str | None) -> str:
    before, after = old or "(not set)", new or "(not set)"
    return f"stays {before}" if old == new else f"{before} -> {after}"


def _say(text: str) -> None:
    print(plain(text), flush=True)
