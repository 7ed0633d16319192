"""The one command line of Ray's that the image answers to."""

import argparse
import re
from dataclasses import dataclass

from heliostat.errors import InvalidInputError
from heliostat.rpc.address import Address

COMMAND = "kuberay-autoscaler"


@dataclass(frozen=True, slots=True)
class Arguments:
    name: str
    namespace: str
    gcs_address: Address | None


def parse(words: list[str]) -> Arguments:
    if words[:1] != [COMMAND]:
        raise InvalidInputError(
            f"this `ray` is Heliostat's stand-in, not Ray, and runs only `ray {COMMAND}`. Use "
            "`heliostat status` here, and Ray's own commands in the head pod's Ray container"
        )
    parser = argparse.ArgumentParser(
        prog=f"ray {COMMAND}",
        description="Scale a RayCluster with Heliostat, and restart Heliostat if it fails.",
        allow_abbrev=False,
    )
    parser.add_argument("--cluster-name", required=True, type=_name, metavar="NAME")
    parser.add_argument("--cluster-namespace", required=True, type=_name, metavar="NAMESPACE")
    parser.add_argument(
        "--gcs-address", type=_address, metavar="HOST:PORT", help="by default, the GCS in this pod"
    )
    given = parser.parse_args(words[1:])
    return Arguments(given.cluster_name, given.cluster_namespace, given.gcs_address)


def _name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,252}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a Kubernetes name")
    return text


def _address(text: str) -> Address:
    try:
        return Address.parse(text)
    except InvalidInputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
