"""What `cluster update` and `cluster delete` ask on a terminal, for a local cluster.

The commands run in this process, on the folder of a running cluster that has no processes.
"""

import sys
from types import SimpleNamespace

import pytest
import yaml

from heliostat.errors import RefusedError, StaleError
from heliostat_cli.commands.cluster import actions, inputs
from heliostat_cli.commands.cluster.options import ChangeOptions
from heliostat_instances.providers.process.local_cluster import launcher_file
from heliostat_instances.providers.process.local_cluster.folder import ClusterFolder
from heliostat_instances.providers.process.local_cluster.record import ClusterPhase, Record

SPARE = {"resources": {"CPU": 1}, "count": 2}
TYPES = {
    "boss": {"resources": {"CPU": 0}},
    "small": {"resources": {"CPU": 1}, "min_workers": 2, "max_workers": 5},
    "large": {"resources": {"CPU": 4}, "max_workers": 3},
}


def config(types=TYPES, max_workers=8, **policy):
    return yaml.safe_dump(
        {
            "cluster_name": "lab",
            "max_workers": max_workers,
            "head_node_type": "boss",
            "provider": {"type": "process", "heliostat": {"spare": [SPARE], **policy}},
            "available_node_types": types,
        }
    )


class Lab:
    def __init__(self, state_dir):
        self.folder = ClusterFolder(state_dir / "clusters" / "local" / "lab")
        self.change = ChangeOptions(state_dir=state_dir, wait=False)
        self.questions = 0
        self.answer = lambda: "n\n"
        self._file = state_dir / "new.yaml"

    def readline(self):
        self.questions += 1
        return self.answer()

    def update(self, text=None, least=(), most=(), max_workers=None):
        if text is not None:
            self._file.write_text(text)
        sizes = inputs.Sizes([], [*least], [*most], max_workers)
        cluster = inputs.changed_cluster(self.change, "lab", text and self._file, sizes)
        actions.update(self.change, cluster, dry_run=False, is_sure=False)

    def agree_after(self, text):
        self.answer = lambda: self.folder.write_config(text) or "y\n"


@pytest.fixture
def lab(tmp_path, monkeypatch):
    made = Lab(tmp_path)
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True, readline=made.readline))
    monkeypatch.setattr(
        "heliostat_cli.commands.cluster.connection.configure_logging", lambda _: None
    )
    head = launcher_file.parse(config()).head
    record = Record(create_time_s=1.0, name_in_file="lab", head=head, phase=ClusterPhase.RUNNING)
    with made.folder.creating(config(), record):
        yield made


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"max_workers": 7}, "the cluster's max_workers goes from 8 to 7"),
        ({"most": ["small=4", "large=4"]}, "max_workers of small goes from 5 to 4"),
        ({"least": ["small=1"]}, "min_workers of small goes from 2 to 1"),
        ({"text": config(max_workers=6)}, "the cluster's max_workers goes from 8 to 6"),
        ({"text": config({k: TYPES[k] for k in ("boss", "small")})}, "type large is removed"),
        ({"text": config(spare=[SPARE | {"count": 1}])}, "less spare capacity"),
        ({"text": config(over_maximum_deadline_s=0)}, "ended with their work after 0 s"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_update_that_can_remove_nodes_asks_first(lab, capsys, change, words):
    with pytest.raises(RefusedError, match="nothing is changed"):
        lab.update(**change)
    assert words in capsys.readouterr().err
    assert lab.folder.config.read_text() == config()
    lab.answer = lambda: "y\n"
    lab.update(**change)
    assert lab.folder.config.read_text() != config()


def test_update_that_only_raises_limits_asks_nothing(lab):
    lab.update(config(spare=[SPARE, SPARE]), ["small=3"], ["large=4"], max_workers=9)
    assert lab.questions == 0
    assert launcher_file.parse(lab.folder.config.read_text()).spec.max_workers == 9


def test_question_says_when_busy_nodes_would_be_ended(lab, capsys):
    lab.folder.write_config(config(over_maximum_deadline_s=30))
    with pytest.raises(RefusedError):
        lab.update(most=["small=2"])
    assert "ended with their work after 30 s" in capsys.readouterr().err


def test_update_of_a_config_that_cannot_be_read_asks(lab):
    lab.folder.write_config("[")
    with pytest.raises(RefusedError, match="nothing is changed"):
        lab.update(config())


def test_answer_does_not_hold_for_a_cluster_that_changed_meanwhile(lab):
    lab.agree_after(config(max_workers=50))
    with pytest.raises(StaleError, match="run the command again"):
        lab.update(max_workers=7)
    assert lab.folder.config.read_text() == config(max_workers=50)
    lab.agree_after(config(max_workers=60))
    with pytest.raises(StaleError, match="run the command again"):
        actions.delete(lab.change, inputs.ref_of(lab.change, "lab"), is_sure=False)
    assert lab.folder.exists()
