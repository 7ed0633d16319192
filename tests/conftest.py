import pytest

pytest.register_assert_rewrite("tests.providers.contract", "tests.support", "tests.e2e.processes")

SLOW_MARKERS = ("ray", "kubernetes", "packaging")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Slow files go first, so that a parallel run does not end with one of them alone."""
    slow = {item.path for item in items if any(map(item.get_closest_marker, SLOW_MARKERS))}
    items.sort(key=lambda item: item.path not in slow)
