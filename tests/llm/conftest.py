import pytest
import yaml

from tests.llm.commands import EXAMPLES, application, cluster, fit, serve, written


@pytest.fixture
def check(tmp_path):
    def fit_on(*models, entry=None, **settings):
        path = serve(tmp_path, entry or application(*models))
        return fit(path, "--config", cluster(tmp_path, **settings))

    return fit_on


@pytest.fixture
def service(tmp_path):
    """Fits the example RayService, after `edit` has had its spec and its worker group."""

    def fit_edited(edit, *flags):
        data = yaml.safe_load((EXAMPLES / "rayservice.yaml").read_text())
        edit(data["spec"], data["spec"]["rayClusterConfig"]["workerGroupSpecs"][0])
        return fit(written(tmp_path / "service.yaml", data), *flags)

    return fit_edited
