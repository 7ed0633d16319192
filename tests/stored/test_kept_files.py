"""Files that earlier versions wrote open whole with today's code."""

import contextlib
import re
import shutil

import pytest

from heliostat.storage import open_for_reading
from tests.stored.formats import FILES, FORMATS
from tests.support.programs import ROOT

KEPT = {each.kept(version): (each, version) for each in FORMATS for version in each.contents}
every_format = pytest.mark.parametrize("stored", FORMATS, ids=lambda each: each.file_name)


@pytest.mark.parametrize("kept", KEPT, ids=lambda path: path.name)
def test_kept_file_opens_whole(kept, tmp_path):
    stored, version = KEPT[kept]
    copy = shutil.copyfile(kept, tmp_path / stored.file_name)
    assert stored.read(copy) == stored.contents[version]
    assert not list(tmp_path.glob("*.damaged-*"))


@every_format
def test_current_version_has_a_kept_file(stored):
    assert stored.kept(stored.version).exists(), "see the steps in tests/stored/formats.py"


@every_format
def test_file_written_today_gives_the_same_content(stored, tmp_path):
    content = stored.contents[stored.version]
    stored.write(tmp_path / stored.file_name, content)
    assert stored.read(tmp_path / stored.file_name) == content


@pytest.mark.parametrize(
    "stored", [x for x in FORMATS if x.file_name.endswith(".sqlite")], ids=lambda x: x.file_name
)
def test_tables_change_only_with_a_new_version(stored, tmp_path):
    def tables(path):
        with contextlib.closing(open_for_reading(path)) as database:
            found = database.execute("SELECT sql FROM sqlite_schema WHERE sql NOT NULL")
            return sorted(" ".join(sql.split()) for (sql,) in found)

    stored.write(tmp_path / stored.file_name, stored.contents[stored.version])
    assert tables(tmp_path / stored.file_name) == tables(stored.kept(stored.version))


def test_no_kept_file_goes_unread():
    assert set(FILES.iterdir()) == set(KEPT)


def test_docs_name_every_format_with_its_version():
    page = (ROOT / "docs" / "architecture.md").read_text()
    section = page.partition("## Stored formats\n")[2].partition("\n## ")[0]
    named = {
        name: int(version)
        for files, version in re.findall(r"^\| (`.*?) \| (\d+) \|", section, re.M)
        for name in re.findall(r"([\w.-]+)`", files)
    }
    assert named | {"recording.gz": 1} == {each.file_name: each.version for each in FORMATS}
