"""Write a file for each format whose current version has none. Kept files are never replaced."""

import shutil
import sys
import tempfile
from pathlib import Path

from tests.stored.formats import FILES, FORMATS

FILES.mkdir(exist_ok=True)
for each in FORMATS:
    if (kept := each.kept(each.version)).exists():
        continue
    if each.version not in each.contents:
        sys.exit(f"formats.py does not say what version {each.version} of {each.file_name} holds")
    with tempfile.TemporaryDirectory() as folder:
        each.write(Path(folder, each.file_name), each.contents[each.version])
        shutil.copyfile(Path(folder, each.file_name), kept)
    print(f"wrote {kept.name}")
