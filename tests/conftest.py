import signal

import pytest

pytest.register_assert_rewrite("tests.providers.contract", "tests.support", "tests.e2e.processes")

SLOW_MARKERS = ("ray", "kubernetes", "packaging")


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and so would the programs that tests interrupt."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def _state_home(tmp_path_factory):
    """Servers make their token there, and tests must not touch the developer's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state-home")))
        yield


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Slow files go first, so that a parallel run does not end with one of them alone."""
    slow = {item.path for item in items if any(map(item.get_closest_marker, SLOW_MARKERS))}
    items.sort(key=lambda item: item.path not in slow)
