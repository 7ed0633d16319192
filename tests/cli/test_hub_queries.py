"""What the commands show of a real hub, and which server they ask."""

import asyncio
import csv
import functools
import io
import json
import os
import re
import shlex
import subprocess
import sys
import time
import types
from typing import NamedTuple

import pytest

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.errors import UnsupportedError
from heliostat.wire.times import timestamp
from heliostat_cli import main
from heliostat_cli.hub_choice import chosen_hub
from heliostat_cli.query_options import QueryOptions
from heliostat_cli.render.status import status_view
from tests.cli.processes import COMMAND, environment, heliostat
from tests.cli.test_on_call import printed
from tests.hub import company
from tests.hub.company import HOSTILE, NO_GPU, NO_PATCH, SPELT_OUT, company_hub
from tests.hub.rig import TOKEN, HubProcess, event, info, models, report, status
from tests.services.stack import Stack
from tests.support.ports import free_address

LIVE = ("status", "why")
REPORTS = ("why --since 1d", "cost", "cost --by team", "savings", "llm list")
QUERIES = (*(f"{each} -A" for each in LIVE), *REPORTS)


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def words(self):
        return " ".join(self.out.split())

    @property
    def data(self):
        return json.loads(self.out)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with company_hub(tmp_path_factory.mktemp("hub")) as running:
        yield running


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a command as on a laptop, where nothing listens on the default addresses."""
    for name in os.environ.keys() - environment().keys():
        monkeypatch.delenv(name)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("heliostat_cli.discovery.DEFAULT_ADDRESS", free_address())
    monkeypatch.setattr("heliostat_cli.hub_choice.DEFAULT_HUB_ADDRESS", free_address())
    monkeypatch.setattr("heliostat.rpc.channel.ATTEMPTS", 1)

    def run(words, **variables):
        capsys.readouterr()
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            patch.setattr(sys, "argv", ["heliostat", *shlex.split(words)])
            with pytest.raises(SystemExit) as ending:
                main.main()
        return Done(ending.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def ask(run, hub):
    return lambda words, **variables: run(words, **hub.env | variables)


def test_clusters_in_trouble_come_first_with_their_problems(ask):
    done = ask("status --all-clusters")
    assert "9 clusters: 2 unhealthy, 1 stuck, 2 silent, 2 healthy, 2 ended." in done.out
    in_order = [
        *("research/notebooks", NO_PATCH, "vision/train-llama-x7k2p RayJob vision 5 6 131.20"),
        *(NO_GPU, "unlike an ended cluster", "research/sweep-42-m4c8q", "Last report 30 min ago"),
        *("Healthy (2)", "search/chat-raycluster-9fj2d", "quiet/empty"),
        "Not shown: 2 ended, 1 silent for over a week",
    ]
    assert re.search(".*".join(map(re.escape, in_order)), done.words), done.out
    assert "RayJob train-llama" in ask("status -A", COLUMNS="120").out


def test_ended_namesakes_are_told_apart_by_what_picks_one(ask):
    listed = ask("status -A --ended").words
    assert re.search(r"vision/etl \(11111111\) .* 5\.00", listed)
    assert "research/forgotten" in listed
    latest = ask("status --cluster vision/etl").words
    assert "uid 22222222" in latest
    assert "1 other cluster matches. --cluster UID picks one: 11111111 vision/etl, ended" in latest
    assert "It cost 5.00 in all" in ask("status --cluster 11111111").words


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-A", 1),
        ("-n search", 0),
        ("-n vision --ended", 0),
        ("--cluster notebooks", 1),
        ("--cluster sweep-42", 1),
        ("--cluster train-llama", 0),
        ("--cluster etl", 0),
    ],
)
def test_status_fails_where_a_clusters_own_would(ask, flags, expected):
    for output in ("text", "json"):
        done = ask(f"status {flags} -o {output}")
        assert (done.status, done.err) == (expected, "")


@pytest.mark.parametrize(("later_h", "expected"), [(5, 1), (6, 0)])
def test_silence_fails_a_list_only_for_as_long_as_its_alert(ask, monkeypatch, later_h, expected):
    clock = types.SimpleNamespace(time=lambda: time.time() + later_h * 3600)
    monkeypatch.setattr("heliostat_cli.commands.hub_status.time", clock)
    done = ask("status -A --cluster sweep-42")
    assert (done.status, "Silent (1)" in done.out) == (expected, True)
    assert ask("status -A --cluster notebooks").status == 1
    assert ask("status --cluster sweep-42").status == 1


def test_last_status_of_a_cluster_that_no_longer_reports_is_in_the_past_tense(ask):
    silent, live = ask("status --cluster sweep-42").words, ask("status --cluster chat").words
    assert "Silent for 30 min" in silent
    assert "was healthy Last plan:" in silent
    assert "is healthy Now:" in live
    assert "Node type Busy" in live


def test_why_gives_the_last_status_or_the_events_with_their_clusters(ask):
    assert f"wait: {NO_GPU}" in ask("why --cluster vision/train-llama").words
    overview = ask("why -A").words
    assert NO_GPU in overview
    assert "chat-raycluster" not in overview
    # The two removals have the same instance, decision and reason.
    events = ask("why --since 1h").words
    for cluster in ("vision/train-llama-x7k2p", "search/chat-raycluster-9fj2d"):
        assert f"[{cluster}] remove worker-1" in events
    assert "launch 4 x a100" in events
    about = ask("why worker-1 --since 1h -n search -o json").data["events"]
    assert [each["cluster"]["name"] for each in about] == [company.CHAT.name]
    assert "remove" not in ask("why a100").out
    assert "for a cluster or a RayJob, give --cluster" in ask("why chat --since 1h").err


def test_why_with_a_cluster_explains_its_jobs_nodes_and_decisions(ask):
    assert re.search(
        r"As of .* UTC job tune has been waiting for 6\d min", ask("why tune --cluster chat").words
    )
    assert "Held by - actor a; started" in ask("why cpu-1 --cluster chat").words
    assert "worker-1: decided to remove the node" in ask("why dddd --cluster chat").words
    assert ask("why tune --cluster chat -o json").data["explanation"]["work"][0]["name"] == "tune"
    assert "remove worker-1" in ask("why cpu --cluster chat").words
    (removal,) = ask("why worker-1 --cluster chat -o json").data["events"]
    assert removal["id"] == "removal"
    assert "no node, job, Serve app or decision" in ask("why nothing --cluster chat").err


def test_why_lists_events_where_the_hub_is_too_old_to_explain(ask, monkeypatch):
    async def explain(*_):
        raise UnsupportedError("the hub does not have this method")

    monkeypatch.setattr("heliostat_cli.hub_queries.explain", explain)
    assert "remove worker-1" in ask("why worker-1 --cluster chat").words


@pytest.mark.parametrize("by", ["cluster", "namespace", "team", "job", "app", "node-type"])
def test_every_grouping_adds_up_to_the_whole_bill_in_each_form(ask, by):
    assert re.search(r"Total +189\.00", ask(f"cost --by {by}").out)
    groups = ask(f"cost --by {by} -o json").data["groups"]
    assert sum(each["cost"] for each in groups) == pytest.approx(189)
    done = ask(f"cost --by {by} -o csv")
    rows = list(csv.DictReader(io.StringIO(done.out)))
    assert all(None not in row and None not in row.values() for row in rows)
    assert sum(float(row["cost"] or 0) for row in rows) == pytest.approx(189)
    assert "research/sweep-42-m4c8q" in done.err


def test_cost_of_ended_clusters_has_no_gap_up_to_now(ask):
    done = ask("cost --cluster vision/etl --by cluster")
    assert "about 2 clusters that match vision/etl" in done.words
    assert re.search(r"\(22222222\) 7\.00 .*\(11111111\) 5\.00", done.words)
    assert "Gap" not in ask("cost --cluster 11111111").out
    rows = csv.DictReader(io.StringIO(ask("cost --cluster etl --by job -o csv").out))
    assert {row["cluster_uid"].lstrip("'") for row in rows} >= {"11111111-aaaa", "22222222-bbbb"}


def test_cost_by_team_shows_the_budgets_of_the_teams_that_are_asked_about(ask):
    budgets = {x["team"]: x for x in ask("cost --by team -o json").data["budgets"]["budgets"]}
    assert {team: each["budget"] for team, each in budgets.items()} == {"vision": 10, "search": 1e6}
    narrowed = ask("cost --by team -n search").words.partition("Budgets for")[2]
    assert re.search(r"search 1,000,000\.00 .* within budget", narrowed)
    assert "vision" not in narrowed
    rows = csv.DictReader(io.StringIO(ask("cost --by team -o csv").out))
    assert {row["team"]: row["month_budget"] for row in rows}["vision"] == "10.000000"


def test_savings_say_where_to_run_a_command_and_give_none_for_an_ended_cluster(ask):
    done = ask("savings")
    assert "1. 900.00 a month in search/chat-raycluster-9fj2d" in done.words
    assert f"     {company.PATCH}\n" in done.out
    assert "beside the Heliostat of search/chat-raycluster-9fj2d: heliostat resume" in done.words
    assert "vision/etl" not in done.out
    for flags in ("--cluster etl", "--ended -n vision"):
        ended = ask(f"savings {flags}").words
        assert "5,000.00 a month in vision/etl (ended" in ended
        assert "minReplicas: 0" in ended
        assert "kubectl" not in ended


def test_llm_list_counts_only_the_gpus_of_clusters_that_report(ask):
    done = ask("llm list --ended", COLUMNS="120")
    assert "search/chat-raycluster-9fj2d chat LLMServer:llama-70b 1-3 H100 4 4-12" in done.words
    assert "vision/etl (ended) chat LLMServer:retired" in done.words
    assert "need 8 to 24 GPUs" in done.words
    (model,) = ask("llm list -n search -o json").data["models"]
    assert (model["cluster"]["owner_name"], model["gpus_at_max"]) == ("chat", 12)


@pytest.mark.parametrize("words", QUERIES)
def test_name_that_matches_nothing_differs_from_a_cluster_with_nothing_to_show(ask, hub, words):
    for flags in ("--cluster nobody", "--namespace nobody", "--cluster search/empty"):
        done = ask(f"{words} {flags}")
        assert (done.status, done.out) == (1, "")
        assert done.err.startswith("heliostat: the hub knows no cluster")
    done = ask(f"{words} --cluster quiet/empty")
    assert (done.status, done.err) == (0, "")
    assert done.out.startswith(f"From the hub at {hub.address} about quiet/empty\n")
    assert ask(f"{words} --cluster quiet/empty -o json").data["hub"] == hub.address


@pytest.mark.parametrize("flags", ["--cluster ''", "-n ''", "--cluster a/", "--cluster a/b -n c"])
def test_empty_or_contradictory_name_is_bad_input(ask, flags):
    done = ask(f"cost {flags}")
    assert (done.status, done.out) == (2, "")


@pytest.mark.parametrize("words", [*QUERIES, "cost --by job", "cost --by cluster"])
def test_another_clusters_text_stays_text_and_reports_fit_80_columns(ask, words):
    for flags in ("", "-n odd", f"--cluster {company.ODD.uid}"):
        assert "\x1b" not in (out := ask(f"{words} {flags}", COLUMNS="240").out)
        assert words == "cost" or SPELT_OUT in out
    lines = ask(words).out.splitlines()
    assert max(len(each) for each in lines if "kubectl" not in each) <= 80


def test_csv_has_no_formula(ask):
    (row, *_) = csv.DictReader(io.StringIO(ask("cost --by job -n odd -o csv").out))
    for column in ("job", "cluster_name", "owner_name", "cluster_team"):
        assert row[column].startswith("'"), column
    assert ask("status -n odd -o json").data["clusters"][0]["info"]["name"] == HOSTILE


def test_reader_sees_only_its_own_namespace(ask):
    assert "1 cluster: 1 healthy" in ask("status -A", HELIOSTAT_HUB_TOKEN=company.READER).out
    refused = ask("cost -n vision", HELIOSTAT_HUB_TOKEN=company.READER)
    assert (refused.status, "may not read the namespace 'vision'" in refused.err) == (1, True)


def test_long_list_is_cut_on_a_terminal_and_whole_in_a_pipe(run, tmp_path, monkeypatch):
    monkeypatch.setattr("heliostat.client.hub_pages.MAX_PAGE_SIZE", 7)
    reports = [
        report(info(f"job-{n}"), status=status(n, problem="no" * (n == 3)), goodbye=n >= 25)
        for n in range(60)
    ]
    with HubProcess(tmp_path, "--plaintext") as hub:
        assert "No clusters." in run("status -A", **hub.env).out
        asyncio.run(company.send(hub, reports))

        def names(flags, **variables):
            out = run(f"status {flags}", **hub.env | variables).out
            return re.findall(r"job-(\d+)|and (\d+) more", out)

        assert len(names("--ended")) == len(names("--ended --all", FORCE_COLOR="1")) == 60
        cut = names("--ended", FORCE_COLOR="1")
        assert [name for name, _ in cut[:3]] == ["3", "24", "23"]
        assert [more for _, more in cut if more] == ["14", "25"]
        # Without TLS, nothing but the server itself says that it is a hub.
        done = run(f"savings --address {hub.address}", HELIOSTAT_TOKEN=TOKEN)
        assert done.out.startswith("From the hub")


def test_report_that_this_release_does_not_understand_hides_no_other(run, tmp_path):
    later = status(
        standing={"mode": 99},
        demand=[{"kind": 99, "description": "{", "count": 1}],
        waiting=[{"hindrance": 99}],
        backoffs=[{}],
    )
    events = [event(1, kind="EVENT_KIND_INSTANCE", instance_id="a", to_state=99)]
    records = [{"model": {"strategy": 99, "fixed_replicas": -1}}]
    reports = [
        report("later", status=later, events=events, models={"records": records}),
        report("usual", status=status(), events=[event(1, count=3)], models=models("llama")),
    ]
    with HubProcess(tmp_path, "--plaintext") as hub:
        asyncio.run(company.send(hub, reports))
        for words in QUERIES:
            for flags in ("", "--cluster later", "-o json"):
                assert run(f"{words} {flags}", **hub.env)[::2] == (0, "")
        assert "[vision/usual] launch 3" in run("why --since 1h", **hub.env).words
        listed = run("llm list", **hub.env).words
        assert "llama" in listed
        assert "a deployment of vision/later is left out" in listed


@pytest.mark.parametrize("words", [*LIVE, *REPORTS])
def test_hub_is_asked_by_its_flag_or_at_its_address(run, hub, words):
    for flags in ("--hub {0} --hub-ca {1}", "--hub {0} --tls-ca {1}", "--address {0} --tls-ca {1}"):
        done = run(f"{words} {flags.format(hub.address, hub.ca_file)}", HELIOSTAT_TOKEN=TOKEN)
        assert (done.out.partition("\n")[0], done.err) == (f"From the hub at {hub.address}", "")


def test_in_a_clusters_pod_only_the_hubs_flags_lead_to_the_hub(run, hub):
    env = hub.env | {"RAY_CLUSTER_NAME": "train"}
    for words in (*LIVE, *REPORTS):
        done = run(words, **env)
        assert (done.status, done.out) == (1, "")
        assert re.match("heliostat: cannot reach the (autoscaler|telemetry) service", done.err)
        assert run(f"{words} -A", **env).out.startswith("From the hub")
    for words in ("why --cluster chat", "savings -n odd", "cost --by namespace"):
        assert run(words, **env).out.startswith("From the hub")


@pytest.mark.parametrize("words", [*LIVE, *REPORTS])
def test_variable_leads_to_the_hub_but_never_hides_a_dead_heliostat(run, hub, words):
    done = run(words, **hub.env)
    if words in LIVE:
        assert (done.status, done.out) == (1, "")
        assert re.match("heliostat: cannot reach the autoscaler.*--all-clusters", done.err)
    else:
        assert done.out.startswith("From the hub")


def test_clusters_own_token_is_not_offered_to_a_hub_elsewhere(run, monkeypatch):
    monkeypatch.setenv("HELIOSTAT_TOKEN", "controls-the-cluster")
    monkeypatch.setenv("HELIOSTAT_HUB", "hub.invalid:7464")
    assert chosen_hub(QueryOptions()).connection.token() is None
    options = QueryOptions(hub="hub.invalid:7464")
    assert chosen_hub(options).connection.token() == "controls-the-cluster"
    monkeypatch.setenv("RAY_CLUSTER_NAME", "train")
    assert chosen_hub(options).connection.token() is None


async def test_address_of_a_cluster_wins_over_the_variable_and_is_no_hub(hub, tmp_path):
    stack = Stack(tmp_path)
    async with stack.running():
        address = stack.peer.address
        ask = functools.partial(asyncio.to_thread, heliostat, "status", "-o", "json")
        own = await ask(env=hub.env | {"HELIOSTAT_ADDRESS": address})
        far = await ask("-A", env=hub.env | {"HELIOSTAT_ADDRESS": address})
        wrong = await ask("-A", "--address", address, env=hub.env)
    assert ("rounds" in json.loads(own.stdout), "counts" in json.loads(far.stdout)) == (True, True)
    assert f"--all-clusters asks a hub, and {address} is not one" in wrong.stderr


def test_unclear_switch_leaves_tls_on_and_stops_no_command(ask):
    assert ask("status -n search", HELIOSTAT_HUB_PLAINTEXT="maybe")[::2] == (0, "")


def test_with_no_hub_named_its_flags_try_this_machine(run, hub, monkeypatch):
    assert "for another hub, give --hub HOST:PORT" in run("status --all-clusters").err
    monkeypatch.setattr("heliostat_cli.hub_choice.DEFAULT_HUB_ADDRESS", hub.address)
    assert "9 clusters" in run("status -A", **hub.env | {"HELIOSTAT_HUB": ""}).out


@pytest.mark.parametrize(
    "words", ["pause", "resume", "top", "plan", "shadow", "snapshot", "llm remove chat"]
)
def test_command_that_a_hub_cannot_answer_says_so(ask, hub, words):
    at_address = f"--address {hub.address}", f"--address {hub.address} --tls-ca {hub.ca_file}"
    for flags in (f"--hub {hub.address}", "--cluster chat", *at_address):
        done = ask(f"{words} {flags}", HELIOSTAT_TOKEN=TOKEN)
        assert done.status
        assert "a hub cannot answer this command" in done.err, flags


def test_cost_by_team_imports_nothing_heavy(hub):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "cost", "--by", "team"]
    done = subprocess.run(
        [*command, "--hub", hub.address], capture_output=True, text=True, env=environment(hub.env)
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "grpc" in imported) == (0, True)
    assert not imported & {
        "numpy",
        "ray",
        "yaml",
        "sqlite3",
        "cryptography",
        "heliostat.model.spec",
    }


def test_clusters_own_status_says_how_reporting_goes_and_where_settings_come_from():
    def shown(height=23, **fields):
        view = status_view(autoscaler_pb2.Status(healthy=True, **fields), height)
        return " ".join(printed(view).split())

    assert "Hub" not in shown()
    well = {"address": "hub:7464", "last_report_time": timestamp(0)}
    assert "Hub: reporting to hub:7464 (last report" in shown(hub=well)
    assert "scaling goes on): no token" in shown(hub=well | {"problem": "no token"})
    rate = {"value": "2", "source": "hub:7464", "from_hub": True}
    settings = [rate | {"key": f"rates.accelerators.G{number}"} for number in range(50)]
    settings.append({"key": "optimize_for", "value": "speed", "source": "policy.yaml"})
    brief = shown(settings=settings)
    assert "Set by policy.yaml: optimize_for=speed Set by the hub at hub:7464: rates" in brief
    assert "and 47 more" in brief
    assert "G49=2" in shown(None, settings=settings)
