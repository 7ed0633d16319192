"""Job lists, as spreadsheets and logs save them."""

import pytest

from heliostat.errors import InvalidInputError
from heliostat_sim.ray.jobs import JobKind
from heliostat_sim.workloads import file as workload_file
from heliostat_sim.workloads.file import load_workload
from tests.support.values import GIB, bundle, node_type, spec_of

SPEC = spec_of(node_type("big", {"CPU": 16, "GPU": 4, "memory": 64 * GIB, "licence": 1}))
CLEAN = """\
at_s,runs_s,kind,bundles,id,after,CPU,memory,GPU
0,300,task,1,a,,1,2147483648,0
0,20,task,1,b,,1,2147483648,0
10.5,60,actor,1,c,a b,2,0,0.5
400,1500,group,2,d,b,0,0,1
"""
HEADER, *ROWS = CLEAN.splitlines()


@pytest.fixture
def load(tmp_path):
    def load(content, extra=""):
        raw = content if isinstance(content, bytes) else content.encode()
        (tmp_path / "jobs.csv").write_bytes(raw)
        (tmp_path / "w.yaml").write_text(f"version: 1\nduration: 1h\njobs: jobs.csv\n{extra}")
        return load_workload(tmp_path / "w.yaml")

    return load


def submitted(workload):
    simulation, jobs = workload.begin(SPEC, None)
    simulation.provider.add("big", 1)
    simulation.run_for(workload.duration_s)
    assert jobs == len(simulation.ray.jobs)
    return [(job.submit_s - simulation.start_s, job.work) for job in simulation.ray.jobs]


def test_a_job_is_submitted_at_its_time_once_those_before_it_have_ended(load):
    small = (bundle({"CPU": 1, "memory": 2 * GIB}),)
    assert [(at_s, w.duration_s, w.kind, w.bundles) for at_s, w in submitted(load(CLEAN))] == [
        (0, 300, JobKind.TASK, small),
        (0, 20, JobKind.TASK, small),
        (300, 60, JobKind.ACTOR, (bundle({"CPU": 2, "GPU": 0.5}),)),
        (400, 1500, JobKind.GROUP, (bundle({"GPU": 1}),) * 2),
    ]


def test_a_list_goes_together_with_entries_of_work(load):
    entry = "work: [{name: a, resources: {CPU: 1}, runs: 1m}]"
    workload = load("at_s,runs_s,kind,licence\n5,60,replica,1\n", entry)
    assert [work.kind for _, work in submitted(workload)] == [JobKind.TASK, JobKind.REPLICA]
    assert workload.load_s == {bundle({"CPU": 1}): 60, bundle({"licence": 1}): 60}


def test_with_no_resource_column_a_job_needs_one_cpu(load):
    workload = load("at_s,runs_s\n0,5\n")
    assert submitted(workload)[0][1].bundles == (bundle({"CPU": 1}),)
    assert "taken to need 1 CPU" in workload.job_list.warnings[0]


def test_jobs_beyond_the_duration_are_left_out_with_a_warning(load):
    workload = load("at_s,runs_s,CPU\n2h,5,1\n0,5,1\n")
    assert len(submitted(workload)) == 1
    assert "line 2, column 'at_s': leaving out 1 job" in workload.job_list.warnings[0]


def test_jobs_of_one_moment_are_submitted_alike_in_any_order_of_rows(load):
    rows = [f"0,{n},{n % 3 + 1}\n" for n in range(1, 20)]
    forward, backward = (load("at_s,runs_s,CPU\n" + "".join(r)) for r in (rows, rows[::-1]))
    assert submitted(forward) == submitted(backward)


def test_a_job_may_wait_for_very_many_others(load):
    names = [f"{n:0200}" for n in range(1000)]
    rows = [f"0,1,{name}," for name in names] + [f"0,7,last,{' '.join(names)}"]
    assert submitted(load("\n".join(["at_s,runs_s,id,after", *rows])))[-1][1].duration_s == 7


SAVED_FORMS = {
    "BOM": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "Unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "quotes": "\n".join('"' + row.replace(",", '","') + '"' for row in (HEADER, *ROWS)),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n,,,,,,,,\n  \n"),
    "blank cells": CLEAN.replace("task,1", ",").replace(",0\n", ",\n"),
    "blank columns": CLEAN.replace("\n", ",,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "title": "Jobs of May,,\n\n" + CLEAN,
    "unsorted": "\n".join([HEADER, *reversed(ROWS)]),
    "units": CLEAN.replace("2147483648", "2Gi").replace("300", "5m").replace("0.5,", "0.5s,"),
    "upper case": CLEAN.upper(),
    "lower case": CLEAN.lower(),
    "text column": "\n".join([f"user,{HEADER}", *(f'"Roe,\nZoë",{row}' for row in ROWS)]),
    "row numbers": "\n".join([f",{HEADER}", *(f"{n},{row}" for n, row in enumerate(ROWS))]),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_saved_form_gives_the_same_jobs_as_a_clean_file(load, form):
    assert submitted(load(SAVED_FORMS[form])) == submitted(load(CLEAN))


def test_an_ignored_column_is_named(load):
    [warning] = load(SAVED_FORMS["text column"]).job_list.warnings
    assert "jobs.csv, line 1, column 'user': ignored, since it holds text" in warning


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "jobs.csv: the file is empty"),
        ("0,5\n", "line 1: there must be a header with the columns at_s and runs_s"),
        ("at_s,runs_s\n", "line 1: there are no jobs"),
        ("at_s,CPU\n0,1", "line 1: the column 'runs_s' is required"),
        ("at_s,run_s\n0,1", "line 1, column 'run_s': unknown column (did you mean 'runs_s'?)"),
        ("at_s,runs_s,afer\n0,1,a", "column 'afer': unknown column (did you mean 'after'?)"),
        ("at_s,runs_s,cpu,CPU\n0,1,1,1", "column 'CPU': column 3 is 'CPU' too"),
        ("at_s,runs_s,mem_gb\n0,1,4", "column 'mem_gb': Ray calls this resource 'memory'"),
        ("at_s,runs_s\n\n0,", "line 3, column 'runs_s': must be seconds"),
        ("at_s,runs_s\n0,-1", "column 'runs_s': must be from 0"),
        ("at_s,runs_s\n0,nan", "column 'runs_s': must be from 0"),
        ("at_s,runs_s\n1767571200,1", "column 'at_s': must count from the workload's start"),
        ("at_s,runs_s\n2h,1", "line 2, column 'at_s': even the first job is not within"),
        ("at_s,runs_s\n0,1,5", "line 2, column 3: the header has 2 columns and this row has 3"),
        ("at_s,runs_s,CPU\n0,1", "line 2, column 'CPU': the header has 3 columns"),
        ('at_s,runs_s\n0,"1\n0,1\n', "line 2: a quote is misplaced or not closed"),
        ('at_s,runs_s\n0,"1,500"', "column 'runs_s': '1,500' could be a fraction or 1500"),
        ("at_s;runs_s\n0;1.500", "column 'runs_s': '1.500' could be a fraction or 1500"),
        ("at_s;runs_s\n0,5;1\n1;1.500", "line 3, column 'runs_s': '1.500' and '0,5' on line 2"),
        ('at_s,runs_s\n0,"1,500.5"', "leave out separators for thousands"),
        ("at_s,runs_s,kind\n0,1,actr", "column 'kind': must be one of task, actor, group, replica"),
        ("at_s,runs_s,bundles\n0,1,2", "column 'bundles': only the kind group"),
        ("at_s,runs_s,kind,bundles\n0,1,group,1.5", "column 'bundles': must be a whole number"),
        ("at_s,runs_s,kind,CPU\n0,1,group,", "a group's bundles must reserve something"),
        ("at_s,runs_s,memory\n0,1,4GB", "column 'memory': must be a number or a quantity"),
        ("at_s,runs_s,memory\n0,1,16", "column 'memory': is in bytes"),
        ("at_s,runs_s,GPU\n0,1,1.5", "column 'GPU': Ray takes only whole devices above 1"),
        ("at_s,runs_s,CPU\n0,1,1e999", "column 'CPU': must be from 0"),
        ("at_s,runs_s,disk\n0,1,two\n0,1,2", "line 2, column 'disk': other cells make this column"),
        ("at_s,runs_s,id\n5,1,a\n0,1,a", "line 3, column 'id': 'a' is on line 2 too"),
        ("at_s,runs_s,after\n0,1,z", "line 2, column 'after': no job has the id 'z'"),
        ("at_s,runs_s,id,after\n0,1,a,a", "line 2, column 'after': these jobs wait for each other"),
        ("at_s,runs_s,id,after\n0,1,a,b\n0,1,b,c\n0,1,c,a", "'a' after 'b' after 'c' after 'a'"),
        ("at_s,runs_s,user\n0,1,Zoë".encode("cp1252"), "line 2: not UTF-8"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_list_is_named_with_its_place_and_cause(load, content, message):
    with pytest.raises(InvalidInputError, match=r"jobs\.csv") as raised:
        load(content)
    assert message in str(raised.value)


def test_rows_are_counted_against_the_limit_before_their_values_are_read(load, monkeypatch):
    monkeypatch.setattr(workload_file, "MAX_JOBS", 3)
    with pytest.raises(InvalidInputError, match="line 5: the workload passes its limit"):
        load("at_s,runs_s\n" + "x,1\n" * 4)


def test_the_bundles_of_groups_count_against_the_limit(load):
    with pytest.raises(InvalidInputError, match="line 202: the workload passes its limit"):
        load("at_s,runs_s,kind,bundles\n" + "0,1,group,10000\n" * 201)


def test_a_list_given_in_place_of_a_workload_is_told_apart(tmp_path):
    with pytest.raises(InvalidInputError, match="is a job list, not a workload"):
        load_workload(tmp_path / "jobs.csv")
