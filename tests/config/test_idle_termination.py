"""Reading `idleTerminationOptions` and `idleSuspend`."""

import pytest

from heliostat.config.loading import parse_config
from heliostat.model.spec import IdleTermination
from heliostat.wire.spec import read_spec, write_spec
from tests.config.manifests import edited


def read(options, more=""):
    fields = f"\nspec:\n  idleTerminationOptions: {options}\n  {more}"
    return parse_config(edited(("\nspec:", fields)), "m.yaml")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("{timeoutSeconds: 600}", IdleTermination(600)),
        ("{timeoutSeconds: 0, policy: Suspend}", IdleTermination(0)),
        ("{timeoutSeconds: 60, policy: Delete}", IdleTermination(60, deletes=True)),
        ("null", None),
    ],
)
def test_options_are_read_and_reach_the_other_services(options, expected):
    config = read(options)
    assert (config.spec.idle_termination, config.warnings) == (expected, ())
    assert read_spec(write_spec(config.spec)).idle_termination == expected


@pytest.mark.parametrize(
    ("options", "field", "cause"),
    [
        ("{policy: Delete}", "timeoutSeconds", "this key is required"),
        ("{timeoutSeconds: -1}", "timeoutSeconds", "greater than or equal to 0"),
        ("{timeoutSeconds: 10m}", "timeoutSeconds", "not '10m'"),
        ("{timeoutSeconds: 1, policy: delete}", "policy", "'Suspend' or 'Delete', not 'delete'"),
        ("{timeoutSeconds: 1, polcy: Delete}", "polcy", "did you mean 'policy'"),
        ("600", "idleTerminationOptions", "must be a mapping"),
    ],
)
def test_faulty_options_end_no_cluster_and_scaling_goes_on(options, field, cause):
    config = read(options)
    (fault,) = [each for each in config.diagnostics if each.severity != "info"]
    assert (fault.code, fault.field.endswith(field)) == ("IDLE_TERMINATION_OFF", True)
    assert cause in fault.message
    assert (config.spec.idle_termination, config.spec.max_workers) == (None, 6)


def test_cluster_that_was_suspended_for_being_idle_has_no_pods_and_says_how_to_start_it():
    config = read("{timeoutSeconds: 600}", "idleSuspend: true")
    assert (config.spec.idle_termination, config.spec.max_workers) == (None, 0)
    (warning,) = config.warnings
    assert "idleSuspend" in warning
    assert "set this to false" in warning
