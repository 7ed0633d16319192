"""The hub's `--readers` file."""

import asyncio

import pytest

from heliostat.config.followed_files import POLL_S
from heliostat.errors import InvalidInputError, UnavailableError
from heliostat_telemetry.hub.readers import MAX_READERS_BYTES, Readers, parse_readers

SECRET = "s3cr3t-of-vision"
VISION = f"""\
readers:
  - name: vision
    token: {SECRET}
    namespaces: [vision, vision-dev]
"""
BOTH = f"""{VISION}\
  - name: speech
    token: other
    namespaces: [speech]
"""


@pytest.mark.virtual_time
async def test_edits_take_effect_and_a_broken_file_lets_no_reader_in(tmp_path):
    path = tmp_path / "readers.yaml"
    path.write_text(BOTH)
    readers = Readers(path, ["full"])
    following = asyncio.create_task(readers.run())
    assert readers.grant_for(SECRET).reads == {"vision", "vision-dev"}
    assert readers.grant_for(SECRET).writes == frozenset()

    async def after(edit):
        edit()
        await asyncio.sleep(3 * POLL_S)

    for damage in (lambda: path.write_text(VISION + "oops"), path.unlink):
        await after(damage)
        assert str(path) in readers.problem
        for token in (SECRET, "other"):
            with pytest.raises(UnavailableError, match="readers file"):
                readers.grant_for(token)
        assert readers.grant_for("a guess") is None

    await after(lambda: path.write_text(VISION.replace(", vision-dev", "")))
    assert (readers.problem, readers.grant_for("other")) == (None, None)
    assert readers.grant_for(SECRET).reads == {"vision"}
    await after(lambda: path.write_text("# nobody\n"))
    assert (readers.problem, readers.grant_for(SECRET)) == (None, None)
    following.cancel()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SECRET, "must be a mapping with `readers`"),
        (f"{SECRET}: [vision]", "line 1: unknown key"),
        (f"readers: {SECRET}", "line 1: readers: must be a list"),
        (f"readers:\n  {SECRET}: [vision]", "readers: must be a list"),
        (f"readers: [{SECRET}]", r"readers\[0\]: must be a mapping"),
        (f"readers:\n- {{name: a, token:{SECRET}}}", "line 2: unknown key"),
        (f"{SECRET}: 1\n{SECRET}: 2", "line 2, column 1: not valid YAML"),
        (VISION.replace(SECRET, f"*{SECRET}"), "line 3, column 12: not valid YAML"),
        (VISION.replace(SECRET, f"!!int {SECRET}"), "line 3, column 12: not valid YAML"),
        (VISION.replace(SECRET, f"[{SECRET}]"), "line 3: .*token: must be text"),
        (VISION.replace(SECRET, "0123"), "token: must be text; put it in quotes"),
        (VISION.replace(SECRET, f"{SECRET}é"), "line 3: .*printable ASCII"),
        (VISION.replace(SECRET, "' '"), "is empty"),
        (VISION.replace(SECRET, "full"), "is the hub's full or read-only token"),
        (BOTH.replace("other", SECRET), "line 6: .*same token"),
        (VISION.replace("    namespaces: [vision, vision-dev]\n", ""), "namespaces: this key is"),
        (VISION.replace("[vision, vision-dev]", SECRET), "namespaces: must be a list"),
        (VISION.replace("vision-dev", "vision-*"), "patterns are not supported"),
        (VISION.replace("vision,", "vision"), "must be the name of one namespace"),
        (VISION + "#" * MAX_READERS_BYTES, "larger than the limit of 1 MiB"),
    ],
    ids=lambda value: value[-24:],
)
def test_mistake_is_named_with_its_place_and_no_token_is_quoted(text, message):
    with pytest.raises(InvalidInputError, match=f"^readers.yaml.*{message}") as refusal:
        parse_readers(text, "readers.yaml", ["full"])
    assert SECRET not in str(refusal.value)
