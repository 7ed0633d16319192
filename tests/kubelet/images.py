"""Builds Heliostat's image and a Ray image with buildah, with no registry and no engine.

Both start from a new Debian tree. buildah keeps each layer by its content, so after the first build
a change to the source needs no network. MIRROR names a Debian mirror, and PIP_INDEX_URL and
PIP_CERT are passed to the build.
"""

import importlib.metadata
import os
import shutil
from pathlib import Path

from tests.kubelet import cache, host
from tests.support.programs import ROOT

RAY_VERSION = importlib.metadata.version("ray")
RAY_IMAGE = f"localhost/rayproject/ray:{RAY_VERSION}"
HELIOSTAT_IMAGE = "localhost/heliostat:test"

_DEBOOTSTRAP = ("--variant=minbase", "--include=ca-certificates,python3-venv", "bookworm")
_BASE = "localhost/" + cache.named("base", _DEBOOTSTRAP)
# What a build mounts, and what buildah keeps in /var/lib, end with the command.
# buildah starts itself again with no variables, so its libraries must be in the loader's cache.
_SCRIPT = """
for folder in /var/lib /var/cache; do mount -t tmpfs tmpfs $folder; done
(IFS=:; ldconfig -X -C /var/cache/ld.so.cache $LD_LIBRARY_PATH)
mount --bind /var/cache/ld.so.cache /etc/ld.so.cache
"""
_PRIVATE = host.after(_SCRIPT)


def build(debian, folder):
    """Writes the two images to `folder`, as archives that containerd can import."""
    with cache.locked():
        if _BASE not in _buildah(debian, "images", "--format={{.Name}}").split():
            _build_base(debian)
        pip = []
        if index := os.environ.get("PIP_INDEX_URL"):
            pip += [f"--build-arg=PIP_INDEX_URL={index}"]
        if certificate := os.environ.get("PIP_CERT"):
            pip += [f"--volume={certificate}:/pip.pem:ro", "--build-arg=PIP_CERT=/pip.pem"]
        sources = {
            HELIOSTAT_IMAGE: [*pip, f"--file={ROOT}/deploy/image/Dockerfile", ROOT],
            RAY_IMAGE: [Path(__file__).with_name("ray_image")],
        }
        archives = []
        for index, (name, source) in enumerate(sources.items()):
            flags = ["--layers", "--pull-never", f"--build-arg=BASE={_BASE}", f"--tag={name}"]
            _buildah(debian, "build", *flags, *source)
            archives.append(folder / f"image-{index}.tar")
            _buildah(debian, "push", name, f"docker-archive:{archives[-1]}:{name}")
    return archives


def _build_base(debian):
    context = cache.FOLDER / "base"
    shutil.rmtree(context, ignore_errors=True)
    tree = context / "tree"
    tree.mkdir(parents=True)
    env = os.environ | cache.environment(debian)
    env["DEBOOTSTRAP_DIR"] = str(debian / "usr/share/debootstrap")
    mirror = os.environ.get("MIRROR", "").split()
    cache.run(*_PRIVATE, "debootstrap", *_DEBOOTSTRAP, tree, *mirror, env=env)
    for downloads in ("var/cache/apt", "var/lib/apt/lists"):
        shutil.rmtree(tree / downloads)
    (context / "Dockerfile").write_text(
        "FROM scratch\nCOPY tree /\nENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin\n"
    )
    _buildah(debian, "build", f"--tag={_BASE}", context)
    shutil.rmtree(context)


def _buildah(debian, verb, *arguments):
    env = os.environ | cache.environment(debian) | {"BUILDAH_ISOLATION": "chroot"}
    store = (f"--root={cache.FOLDER}/layers", "--runroot=/var/lib/run", "--storage-driver=overlay")
    policy = f"--signature-policy={debian}/etc/containers/policy.json"
    # A build makes the folder of CNI settings, by default in /etc, although it uses none.
    flags = {"build": [policy, "--cni-config-dir=/var/lib/cni"], "push": [policy]}.get(verb, [])
    return cache.run(*_PRIVATE, "buildah", *store, verb, *flags, *arguments, env=env)
