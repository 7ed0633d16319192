"""`report` and `fit` on applications that no builder of Ray's makes."""

import pytest
import yaml

from heliostat.config.parsing.document import Document
from heliostat.errors import InvalidInputError
from heliostat_llm.applications import read_application
from tests.llm.commands import (
    EXAMPLES,
    application,
    blockers,
    cluster,
    engine,
    fit,
    message,
    model,
    node_type,
    own,
    report,
    run,
    serve,
)

CPUS = {"gpus": None, "actor": {"num_cpus": 4}}
GROUP = [{"CPU": 1}, {"GPU": 1}, {"GPU": 1}]
ACCELERATOR = "ray.io/accelerator-type"


def variables(**given):
    return {"runtime_env": {"env_vars": given}}


def gpus(found):
    return found["gpus_at_min"], found["gpus_at_max"]


def said(*args):
    return " ".join(run(*args).stdout.split())


@pytest.mark.parametrize(
    ("deployment", "expected"),
    [
        (engine(replicas=3, gpus=2), (6, 6)),
        (engine(replicas=(1, 4)), (1, 4)),
        (engine(replicas=(0, 3), gpus=0.1), (0, 0.3)),
        (engine(replicas="auto"), (1, 100)),
        (engine(replicas="auto", autoscaling_config={"max_replicas": 5}), (1, 5)),
        (engine(replicas=None, autoscaling_config={"min_replicas": 0}), (0, 1)),
        (engine(replicas=2, gpus=None, placement_group_bundles=GROUP), (4, 4)),
        (engine(placement_group_bundles=[{"CPU": 1, "GPU": 1}, {"GPU": 1}]), (2, 2)),
        (engine(gpus="1"), (1, 1)),
        (engine(gpus=0), (0, 0)),
    ],
)
def test_what_a_deployment_states_is_counted(tmp_path, deployment, expected):
    found = report(serve(tmp_path, own(deployment)))
    assert (gpus(found), gpus(found["other_deployments"][0])) == (expected, expected)
    assert (found["unknown"], found["warnings"], found["tags"]["LLM_SERVE_MODELS"]) == ([], [], "")


@pytest.mark.parametrize(
    ("entry", "known", "why"),
    [
        (own(), 0, "only its code says what it runs"),
        (own(engine(replicas=2, gpus=None)), 0, "states no resources"),
        (own(engine("Chat", **CPUS)), 0, "may reserve some in a placement group"),
        (own(engine(**CPUS), **variables(TENSOR_PARALLELISM="2")), 0, "suggests 2 devices"),
        (own(engine(), args={"tensor-parallel-size": 2, "pp_size": 2}), 1, "suggests 4 devices"),
        (own(engine("VLLM", **CPUS), engine("Embedder")), 1, "the need of VLLM is unknown"),
        (own(engine("Chat", **CPUS), engine("Embedder")), 1, "the need of Chat is unknown"),
        (own(engine("VLLM", gpus=0), engine("Ranker", **CPUS)), 0, "the need of Ranker is unknown"),
        (own(engine(placement_group_strategy="PACK")), 1, "bundles that only its code states"),
        (own(engine(deployment_actors=[{"actor_options": {"num_gpus": 1}}])), 1, "its deployment_"),
        (own(engine(gpus=None, num_gpus=1)), 0, "move it to ray_actor_options"),
        (own(engine(gpus=None, actor={"num_gpu": 1})), 0, "did you mean 'num_gpus'"),
    ],
)
def test_what_is_left_to_the_code_is_unknown_and_never_zero(tmp_path, entry, known, why):
    path = serve(tmp_path, entry)
    found = report(path)
    assert (gpus(found), found["known_gpus_at_max"]) == ((None, None), known)
    assert why in " ".join(found["warnings"])
    assert "an unknown number" in said("report", path)


@pytest.mark.parametrize("name", ["Api", "LLMRouter"])
def test_cpu_deployment_beside_one_that_states_its_gpus_needs_none(tmp_path, name):
    entry = own(engine(name, **CPUS), engine("Worker", gpus=2), **variables(TP_SIZE="2"))
    assert gpus(report(serve(tmp_path, entry))) == (2, 2)


def test_missing_count_is_serves_default_and_leaves_the_fit_unproven(check):
    status, found = check(entry=own(engine(replicas=None)), g=node_type(1, CPU=4, GPU=1))
    assert (status, found["cases"]["maximum"]["gpus"]) == (0, 1)
    assert found["unproven"] == ["the code of Engine leaves it at 1 replica"]


def test_builders_own_code_and_the_unknown_add_up_to_a_lower_bound(tmp_path):
    sleeping = own(engine(replicas=(0, 2), gpus=None), name="later")
    path = serve(tmp_path, application(model(tp=2)), own(engine(replicas=(1, 4))), sleeping)
    found = report(path)
    assert (gpus(found), found["known_gpus_at_max"]) == ((3, None), 6)
    assert "at least 3 to 6 GPUs, plus an unknown number for later/Engine." in said("report", path)

    args = path, "--config", cluster(tmp_path, g=node_type(1, CPU=16, GPU=6))
    status, found = fit(*args)
    assert (status, found["proven"], found["unknown"]) == (0, False, ["later/Engine"])
    assert [found["cases"][x]["gpus"] for x in ("minimum", "maximum")] == [3, None]
    assert (said("fit", *args).startswith("Unknown: "), fit(*args, "--strict")[0]) == (True, 1)
    assert fit(path, "--config", cluster(tmp_path, g=node_type(1, CPU=16, GPU=5)))[0] == 1


def test_other_accelerators_are_totalled_and_placed(tmp_path):
    cores = {"resources": {"neuron_cores": 2}}
    path = serve(tmp_path, own(engine(replicas=(2, 6), gpus=None, actor=cores)))
    assert report(path)["other_accelerators"] == {"neuron_cores": {"at_min": 4, "at_max": 12}}
    assert "need 4 to 12 neuron_cores." in said("report", path)
    _, found = fit(path, "--config", cluster(tmp_path, n=node_type(2, CPU=8, neuron_cores=4)))
    assert blockers(found) == [("TYPE_MAXIMUM", "n", 3)]
    _, found = fit(path, "--config", cluster(tmp_path, n=node_type(2, CPU=8)))
    assert "Ray may detect them when a node starts" in message(found)


def test_target_capacity_scales_the_report_but_not_the_maximum(tmp_path):
    path = serve(tmp_path, own(engine(replicas=4)), target_capacity=50)
    assert gpus(report(path)) == (2, 2)
    _, found = fit(path, "--config", cluster(tmp_path, g=node_type(2, CPU=4, GPU=1)))
    assert blockers(found) == [("TYPE_MAXIMUM", "g", 4)]


def test_service_that_outgrows_its_group_fails_only_at_its_maximum(service):
    def edit(spec, _):
        spec["serveConfigV2"] = yaml.safe_dump({"applications": [own(engine(replicas=(1, 6)))]})

    status, found = service(edit)
    assert (status, blockers(found)) == (1, [("TYPE_MAXIMUM", "l4", 3)])
    assert (found["cases"]["minimum"]["proven"], found["other_deployments"][0]["gpu_type"]) == (
        True,
        "L4",
    )


def grouped(strategy, **settings):
    options = {"placement_group_bundles": GROUP, "placement_group_strategy": strategy}
    return engine(gpus=None, **options, **settings)


@pytest.mark.parametrize(
    ("deployment", "nodes"),
    [
        (engine(replicas=2), {"t4": 1}),
        (engine(replicas=2, max_replicas_per_node=1), {"t4": 2}),
        (engine(replicas=7, gpus=0, max_replicas_per_node=3), {"t4": 3}),
        (engine(actor={"memory": 32 * 2**30}), {"l4": 1}),
        (engine(actor={"accelerator_type": "L4"}), {"l4": 1}),
        (engine(actor={"resources": {"disk": 1}}), {"l4": 1}),
        (engine(actor={"label_selector": {"pool": "in(a, b)"}}), {"l4": 1}),
        (engine(actor={"label_selector": {ACCELERATOR: "!T4"}}), {"l4": 1}),
        (engine(actor={"label_selector": {"ray.io/node-group": "l4"}}), {"l4": 1}),
        (
            engine(
                actor={
                    "label_selector": {ACCELERATOR: "H100"},
                    "fallback_strategy": [{"label_selector": {ACCELERATOR: "L4"}}],
                }
            ),
            {"l4": 1},
        ),
        (grouped("STRICT_PACK"), {"t4": 1}),
        (grouped("STRICT_SPREAD"), {"t4": 3}),
        (grouped("PACK", placement_group_bundle_label_selector=[{"pool": "a"}]), {"l4": 1}),
    ],
)
def test_placement_options_choose_the_nodes(check, deployment, nodes):
    types = {
        "t4": node_type(4, "T4", CPU=8, GPU=2, memory=16 * 2**30),
        "l4": node_type(4, "L4", CPU=8, GPU=2, memory=2**36, disk=1) | {"labels": {"pool": "a"}},
    }
    status, found = check(entry=own(deployment), policy={"prices": {"t4": 1, "l4": 9}}, **types)
    assert (status, found["proven"], found["cases"]["maximum"]["nodes"]) == (0, True, nodes)


@pytest.mark.parametrize(
    ("deployment", "why"),
    [
        (engine(gpus=4), "needs 4 GPU on one node"),
        (engine(actor={"accelerator_type": "H100"}), "asks for accelerator H100"),
        (engine(actor={"label_selector": {"pool": "b"}}), "matches the label selector pool in (b)"),
        (engine(replicas=2, max_replicas_per_node=1), "but for its max_replicas_per_node"),
        (engine(replicas=2, actor={"num_cpus": 8}), "CPU is what runs out"),
    ],
)
def test_option_that_no_node_meets_is_named(check, deployment, why):
    status, found = check(entry=own(deployment), l4=node_type(1, "L4", CPU=8, GPU=2))
    assert (status, why in message(found)) == (1, True)


def test_selector_of_an_accelerator_that_is_unknown_is_unproven(check):
    entry = own(engine(actor={"label_selector": {ACCELERATOR: "L4"}}))
    status, found = check(entry=entry, g=node_type(1, CPU=8, GPU=1) | {"min_workers": 1})
    assert (status, found["unproven"]) == (0, ["g has L4"])
    labelled = node_type(1, CPU=8, GPU=1) | {"labels": {ACCELERATOR: "L4"}}
    assert check(entry=entry, g=labelled)[1]["proven"]


def test_bundle_selector_of_a_builders_model_is_followed(check):
    options = {"placement_group_bundle_label_selector": [{ACCELERATOR: "L4"}]}
    types = {name: node_type(1, name.upper(), CPU=8, GPU=2) for name in ("t4", "l4")}
    policy = {"prices": {"t4": 1, "l4": 9}}
    _, found = check(model(tp=2, deployment_config=options), policy=policy, **types)
    assert (found["proven"], found["cases"]["maximum"]["nodes"]) == (True, {"l4": 1})


@pytest.mark.parametrize(
    ("deployment", "cause"),
    [
        (engine(gpus=1.5), "num_gpus: Ray takes a fraction of one GPU"),
        (engine(gpus=None, placement_group_bundles=[{"GPU": 1.5}]), "a whole number of GPUs"),
        (engine(gpus="${GPUS}"), "num_gpus: must be a valid number"),
        (engine(max_replicas_per_node=0), "max_replicas_per_node: must be"),
        (grouped("PACK", max_replicas_per_node=1), "Ray refuses this with placement_group_bundles"),
        (grouped("PACK", placement_group_bundle_label_selector=[{}, {}]), "each of the 3"),
        (engine(placement_group_bundles=GROUP), "asks for 1 GPU, but its first bundle has 0 GPU"),
        (engine(gpus=None, placement_group_bundles=[{"GPU": 0}]), "must ask for something"),
        (engine(autoscaling_config={"max_replicas": 2}), "not both"),
    ],
)
def test_what_ray_refuses_is_refused(tmp_path, deployment, cause):
    with pytest.raises(InvalidInputError, match=cause):
        report(serve(tmp_path, own(deployment)))


def test_engine_setting_that_is_no_number_is_not_kept_or_quoted():
    settings = {"gpu_memory_utilization": "hf_secret", "tp_size": ["hf_secret"]}
    entry = own(engine(user_config=settings), args=settings, **variables(**settings))
    found = read_application(Document("the dashboard", entry, None))
    assert (found.own[0].gpu_memory, "hf_secret" in repr(found)) == (None, False)


def test_example_is_counted_and_fits():
    assert "need 1.25 to 4.25 GPUs." in said("report", EXAMPLES / "own-app.yaml")
    status, found = fit(EXAMPLES / "own-app.yaml", "--config", EXAMPLES / "cluster.yaml")
    assert (status, found["proven"]) == (0, True)
