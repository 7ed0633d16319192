"""The file that keeps a resize across a restart, when it is not as it was written."""

import pytest
from structlog.testing import capture_logs

from heliostat.errors import InvalidInputError
from heliostat_instances.providers.vertex.pending_resize import FILE_NAME, ResizeFile


@pytest.mark.parametrize(
    "content",
    [b"", b"[]", b"\xff\xfe", b'{"version": 1}', b'{"version": 1, "cluster": "c", "counts": 3}'],
)
def test_damaged_file_is_logged_and_no_resize_is_followed(tmp_path, content):
    (tmp_path / FILE_NAME).write_bytes(content)
    with capture_logs() as logs:
        assert ResizeFile(tmp_path).load("c") is None
    (log,) = logs
    assert f"{FILE_NAME} is damaged" in log["error"]


def test_file_of_a_newer_version_is_refused(tmp_path):
    (tmp_path / FILE_NAME).write_text('{"version": 2}')
    with pytest.raises(InvalidInputError, match=r"has version 2.*upgrade Heliostat"):
        ResizeFile(tmp_path).load("c")
