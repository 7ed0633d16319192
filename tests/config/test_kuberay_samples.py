"""`heliostat check` on KubeRay's own samples, and on the cases that they miss."""

import json

import pytest

from tests.config.manifests import check
from tests.support.programs import ROOT, missing

FIXTURES = ROOT.parent / "shared/fixtures/kuberay"
SAMPLES = sorted(FIXTURES.glob("corpus*/*.yaml"))


@pytest.mark.parametrize("path", SAMPLES or [None], ids=lambda path: path and path.stem)
def test_sample_gives_the_expected_result(path):
    if path is None:
        missing(f"KubeRay's samples and their expected results are not in {FIXTURES}")
    expected = json.loads(path.with_suffix(".expected.json").read_text())
    status, report = check(path)
    if "error" in expected:
        assert (status, report["diagnostics"][0]["code"]) == (1, "GROUP_SET_ASIDE")
        return
    assert (status, {key: report[key] for key in expected}) == (0, expected)
    listed = [
        each
        for each in report["diagnostics"]
        if each["code"] == "RAY_FAILS"
        or (each["difference"] and not each["difference"]["key"].startswith("other_hosts."))
    ]
    assert bool(listed) == path.with_suffix(".stock.json").exists()
