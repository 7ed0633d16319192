"""Programs that some tests need and a developer's machine may lack."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
_PACKAGES = {
    "helm": "kubernetes-helm",
    "kube-apiserver": "kubernetes-server",
    "kube-controller-manager": "kubernetes-server",
    "kube-scheduler": "kubernetes-server",
    "kubectl": "kubernetes-client",
    "kubelet": "kubernetes-server",
    "ssh": "openssh",
    "ssh-keygen": "openssh",
    "sshd": "openssh",
}


def missing(why):
    """Skip the test, except in CI, where nothing may be missing."""
    if os.environ.get("CI"):
        pytest.fail(why)
    pytest.skip(why)


def program(name):
    path = shutil.which(name) or shutil.which(name, path=ROOT / ".tools" / "bin")
    if path is None:
        verb = "install" if (ROOT / ".tools" / "conda-meta").exists() else "create"
        command = f"micromamba {verb} -p ./.tools -c conda-forge {_PACKAGES.get(name, name)}"
        missing(f"{name} is not installed: {command}")
    return path
