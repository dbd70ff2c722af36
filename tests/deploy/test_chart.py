"""What the chart renders, and what it refuses."""

import json
import re

import pytest
from ruamel.yaml import YAML

from helm.schema import schema
from symserve import __version__
from symserve.limits import Limits
from tests.deploy.chart import CHART, helm, pod_spec, profile, render, template
from tests.support import ROOT


def test_the_schema_is_current():
    stored = json.loads((CHART / "values.schema.json").read_text("utf-8"))
    assert stored == schema(), "run: python -m helm.schema"


def test_the_default_tag_is_the_version():
    assert pod_spec(render())["containers"][0]["image"] == f"symserve:{__version__}"


@pytest.mark.parametrize("name", ["default", "gpu", "everything"])
def test_lint(name):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, profile(name)).stdout


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("replicaCount: 3", "replicaCount"),
        ("gpu: {enable: true}", "enable"),
        ("resources: {limit: {cpu: 1}}", "limit"),
        ("apiKeys: {secretName: keys}", "secretName"),
        ("tolerations: [{kye: a}]", "kye"),
        ("config: {limits: {body_byte: 1}}", "body_byte"),
        ("config: {models: {a: {preprocessing: {resise: 1}}}}", "resise"),
        ("config: {port: 9000}", "port"),
        ("config: {api_keys: [in-plain-sight]}", "api_keys"),
        ("replicas:", "missing property 'replicas'"),
        ("apiKeys: {secret: }", "missing property 'secret'"),
        # Helm reads these as false and as 1.1.
        ("config: {models: {a: {shapes: {data: [N, 3]}}}}", "got boolean"),
        ("image: {tag: 1.10}", "got number"),
        ("image: {repository: ''}", "image.repository"),
        ("ingress: {enabled: true}", "ingress.host"),
        ("autoscaling: {enabled: true, cpuPercent: 0}", "autoscaling.queueDepth"),
        ("models: {paths: [--plugin=x.py]}", "/models/paths"),
        ("models: {downloads: {../up: 's3://a/b'}}", "../up"),
        ("models: {downloads: {a: 'file:///a.onnx'}}", "/models/downloads/a"),
        ("models: {downloads: {a: 'https://models.example/folder/'}}", "/models/downloads/a"),
    ],
)
def test_refusals(values, cause):
    result = template(values, check=False)
    assert result.returncode == 1
    assert cause in result.stderr


def test_the_manuals_values_are_accepted():
    (values,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)
    assert len(pod_spec(render(values))["initContainers"]) == 2


def test_gpu_values_ask_for_a_gpu():
    spec = pod_spec(render({"resources": {"limits": {"memory": "8Gi"}}}, profile("gpu")))
    (container,) = spec["containers"]
    assert container["resources"]["limits"] == {"memory": "8Gi", "nvidia.com/gpu": 1}
    assert spec["runtimeClassName"] == "nvidia"
    assert [each["key"] for each in spec["tolerations"]] == ["nvidia.com/gpu"]


@pytest.mark.parametrize("limits", [{}, {"shutdown_seconds": 99.5, "shutdown_delay_seconds": 7}])
def test_the_grace_period_outlasts_the_shutdown(limits):
    spec = pod_spec(render({"config": {"limits": limits}}))
    sleep = spec["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
    needed = sleep + Limits(**limits).shutdown_delay_seconds + Limits(**limits).shutdown_seconds
    assert needed < spec["terminationGracePeriodSeconds"] < needed + 10


def test_selectors_find_the_servers_and_not_the_test():
    objects = render({"podLabels": {"app.kubernetes.io/name": "x"}}, profile("everything"))
    for selector in (
        objects["Service"]["spec"]["selector"],
        objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"],
        objects["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"],
    ):
        servers = objects["Deployment"]["spec"]["template"]
        assert selector.items() <= servers["metadata"]["labels"].items()
        assert not selector.items() <= objects["Pod"]["metadata"]["labels"].items()
    scraped = objects["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
    assert scraped.items() <= objects["Service"]["metadata"]["labels"].items()
    assert "replicas" not in objects["Deployment"]["spec"]  # an upgrade would undo the autoscaler


def test_a_scrape_sends_a_key_only_if_one_is_named():
    (plain,) = render({"serviceMonitor": {"enabled": True}})["ServiceMonitor"]["spec"]["endpoints"]
    (keyed,) = render({}, profile("everything"))["ServiceMonitor"]["spec"]["endpoints"]
    secret = {"name": "symserve-keys", "key": "prometheus"}
    assert "authorization" not in plain
    assert keyed == plain | {"authorization": {"type": "Bearer", "credentials": secret}}


def test_a_packaged_chart_carries_the_rules_and_dashboard_of_configs(tmp_path):
    helm("package", CHART, "--destination", tmp_path)
    objects = render({}, profile("everything"), chart=next(tmp_path.glob("*.tgz")))
    rules = YAML(typ="safe").load(ROOT / "configs/prometheus-rules.yaml")
    assert objects["PrometheusRule"]["spec"] == rules
    dashboard = (ROOT / "configs/grafana-dashboard.json").read_text("utf-8")
    assert objects["dashboard"]["data"] == {"symserve.json": dashboard}
