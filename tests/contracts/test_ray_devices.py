"""Our list of accelerators, held against the installed Ray's."""

from ray._private.accelerators import get_all_accelerator_managers

from heliostat.model.resources import DEVICE_RESOURCES


def test_every_accelerator_of_rays_is_handed_out_by_the_device():
    assert {each.get_resource_name() for each in get_all_accelerator_managers()} <= DEVICE_RESOURCES
