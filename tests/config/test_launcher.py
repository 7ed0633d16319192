import json
from pathlib import Path

import pytest
import ray
import yaml

from heliostat.config.loading import load_config
from heliostat.errors import InvalidInputError
from heliostat.model.resources import UNIT
from heliostat.wire.spec import read_spec, write_spec

FILE = """\
cluster_name: demo
max_workers: 4
idle_timeout_minutes: 0.5
head_node_type: head
provider:
  type: process
  heliostat:
    prices: {small: 0.10}
available_node_types:
  head: {resources: {CPU: 0}}
  small:
    resources: {CPU: 2, memory: 1000000000}
    labels: {zone: münchen}
    min_workers: 1
  gpu: {resources: {CPU: 2, GPU: 1}, max_workers: 1, idle_timeout_s: 5, priority: 3}
"""


@pytest.fixture
def load(tmp_path):
    def loading(content, policy=None):
        raw = content if isinstance(content, bytes) else content.encode()
        (tmp_path / "cluster.yaml").write_bytes(raw)
        (tmp_path / "policy.yaml").write_text(policy or "")
        policy_path = None if policy is None else tmp_path / "policy.yaml"
        return load_config(tmp_path / "cluster.yaml", policy_path)

    return loading


def test_launcher_file_is_read_whole(load):
    config = load(FILE)
    spec = config.spec
    small, gpu = spec.node_types["small"], spec.node_types["gpu"]
    assert (spec.name, spec.max_workers, spec.idle_timeout_s) == ("demo", 4, 30)
    assert small.resources == {"CPU": 2 * UNIT, "memory": 10**9 * UNIT}
    assert (small.min_workers, small.price_per_hour, small.labels) == (1, 0.1, {"zone": "münchen"})
    assert (spec.idle_timeout_of("gpu"), spec.idle_timeout_of("small"), gpu.priority) == (5, 30, 3)
    assert config.warnings == ()
    assert read_spec(write_spec(spec)) == spec


def test_defaults_are_those_that_ray_fills_in(load):
    from ray.autoscaler._private.util import fill_node_type_min_max_workers

    defaults = yaml.safe_load(
        (Path(ray.__file__).parent / "autoscaler/aws/defaults.yaml").read_text()
    )
    given = {
        "provider": {"type": "aws"},
        "available_node_types": {"ray.head.default": {}, "worker": {"resources": {"CPU": 1}}},
    }
    spec = load(json.dumps(given)).spec
    rays = defaults | given
    fill_node_type_min_max_workers(rays)
    assert (spec.name, spec.head_node_type) == (rays["cluster_name"], rays["head_node_type"])
    assert (spec.max_workers, spec.upscaling_speed) == (
        rays["max_workers"],
        rays["upscaling_speed"],
    )
    assert spec.idle_timeout_s == rays["idle_timeout_minutes"] * 60
    assert {name: (t.min_workers, t.max_workers) for name, t in spec.node_types.items()} == {
        name: (entry["min_workers"], entry["max_workers"])
        for name, entry in rays["available_node_types"].items()
    }


@pytest.mark.parametrize(
    "saved",
    [
        FILE.replace("\n", "\r\n"),
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        f"---\n# nothing\n---\n{FILE}---\n",
        FILE.replace("max_workers: 4", "max_workers: '4'").replace("1000000000", "1e9"),
        FILE.replace("    min_workers: 1\n", "    min_workers: 1\n    max_workers:\n"),
        FILE.replace("head: {res", "head: &base {res").replace("gpu: {", "gpu: {<<: *base, "),
        json.dumps(yaml.safe_load(FILE), indent="\t"),
    ],
    ids=["crlf", "bom", "utf-16", "empty documents", "quoted", "blank", "anchors", "tabbed json"],
)
def test_file_gives_the_same_spec_however_it_is_saved(load, saved):
    assert load(saved) == load(FILE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_workers: 4", "max_workers: many", "line 2: max_workers: must be a valid integer"),
        ("min_workers: 1", "min_workers: 5\n    max_workers: 5", "4 is below the sum of the"),
        ("max_workers: 4", "max_workers: yes", "must be a number, not True"),
        ("CPU: 2, mem", "CPU: -2, mem", "line 12: available_node_types.small.resources.CPU: must"),
        ("CPU: 2, mem", "CPU: .nan, mem", "CPU: must be greater than or equal to 0, not nan"),
        ("münchen", "1.10", "labels.zone: must be text, not 1.1; put it in quotes"),
        ("min_workers: 1", "min_workers: 9", "9 is above its max_workers of 4"),
        ("head_node_type: head", "head_node_type: haed", "did you mean 'head'"),
        ("head_node_type: head\n", "", "head_node_type: this key is required"),
        (
            "prices:",
            "price:",
            "line 8: provider.heliostat.price: unknown key (did you mean 'prices'",
        ),
        (
            "max_workers: 1",
            "max_worker: 1",
            "gpu.max_worker: unknown key (did you mean 'max_workers'",
        ),
        ("  gpu:", "  small:", "line 15, column 3: the key 'small' is given twice"),
        ("  gpu: {", "  gpu: [{", "line 16"),
        ("cluster_name: demo", "a: 1\n---\nb: 2", "holds 2 documents"),
        ("cluster_name: demo", "cluster_name:\xa0demo", "has a no-break space"),
        ("  type: process", "\ttype: process", "line 6, column 1: found character '\\t'"),
        (FILE, f"```yaml\n{FILE}```", "line 1, column 1: found character '`'"),
        (FILE, '// why\n{\n  "a": 1}', "line 3, column 6: mapping values are not allowed"),
        ("max_workers: 4", "max_workers: !!bool maybe", "does not suit its !! tag"),
        (FILE, "", "the file is empty"),
        (FILE, "- 1", "must be a mapping of keys to values, not a list"),
        (FILE, "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_file_is_refused_with_its_place_and_cause(load, old, new, message):
    with pytest.raises(InvalidInputError, match=r"cluster\.yaml") as caught:
        load(FILE.replace(old, new))
    assert message in str(caught.value)


def test_file_in_another_encoding_is_refused_by_line(load):
    with pytest.raises(InvalidInputError, match="line 13: not UTF-8"):
        load(FILE.encode("latin-1"))


def test_every_setting_that_is_not_honoured_is_named(load):
    extra = "setup_commands: [make]\nfile_mounts: {}\nmin_workers: 2\n"
    text = FILE.replace("{small: 0.10}", "{smal: 0.10}").replace(
        "priority: 3", "node_config: {a: 1}"
    )
    unused, price = load(text + extra).warnings
    assert unused.endswith(": setup_commands, min_workers, available_node_types.gpu.node_config")
    assert "prices.smal is not a node type (did you mean 'small'?)" in price


def test_policy_file_takes_the_place_of_the_embedded_policy(load):
    config = load(FILE, "prices: {gpu: 2}\nmax_concurrent_drains: 3\n")
    prices = [config.spec.node_types[name].price_per_hour for name in ("small", "gpu")]
    assert (prices, config.spec.policy.max_concurrent_drains) == ([None, 2], 3)
    assert "provider.heliostat is not used" in config.warnings[0]


def test_accelerator_resource_gives_the_label_that_ray_gives(load):
    spec = load(FILE.replace("GPU: 1}", "GPU: 1, 'accelerator_type:T4': 1}")).spec
    assert spec.node_types["gpu"].labels == {"ray.io/accelerator-type": "T4"}
