"""The chart on a real API server, in namespaces that enforce the restricted Pod Security level."""

import pytest

from tests.deploy.chart import CHART, by_kind, profile, render
from tests.deploy.programs import wait_for

pytestmark = pytest.mark.xdist_group("cluster")

ALWAYS = {"ConfigMap", "Deployment", "PodDisruptionBudget", "Service"}
OPTIONAL = {
    "HorizontalPodAutoscaler",
    "Ingress",
    "NetworkPolicy",
    "PrometheusRule",
    "ServiceMonitor",
}


@pytest.mark.parametrize("values", ["default", "gpu", "everything"])
def test_install_upgrade_rollback_uninstall(cluster, values):
    name = f"{values}-values"
    namespace = cluster.restricted_namespace(name)

    def helm(*arguments):
        result = cluster.helm(namespace, *arguments)
        assert "warn" not in result.stderr.lower()  # Pod Security, unknown fields, deprecations
        return result.stdout

    def objects():
        return by_kind(cluster.get(",".join(ALWAYS | OPTIONAL), name))

    def state():
        """The configuration, once a pod has been admitted for it."""
        now = objects()
        wanted = now["Deployment"]["spec"]["template"]["metadata"]["annotations"]
        wait_for(
            lambda: wanted in [pod["metadata"]["annotations"] for pod in cluster.get("pods", name)],
            lambda: cluster.get("events", name),
        )
        return wanted["checksum/config"], now["ConfigMap"]["data"]["symserve.yaml"]

    assert "/v2/" in helm("install", "demo", CHART, profile(values))
    assert set(objects()) == (
        {*ALWAYS, *OPTIONAL, "dashboard"} if values == "everything" else ALWAYS
    )
    first = state()
    cluster.kubectl(
        "create", namespace, "--filename=-", "--dry-run=server", input=helm("get", "hooks", "demo")
    )

    helm("upgrade", "demo", CHART, profile(values), "--set=config.log_level=debug")
    checksum, config = state()
    assert checksum != first[0]
    assert "log_level: debug" in config

    helm("rollback", "demo", "1")
    assert state() == first

    helm("uninstall", "demo")
    assert objects() == {}


def test_a_pod_that_breaks_the_level_is_refused(cluster):
    namespace = cluster.restricted_namespace("control")
    pod = render({"podSecurityContext": {"runAsUser": 0}}, namespace)["Pod"]
    assert "violates PodSecurity" in cluster.create(pod, check=False).stderr


@pytest.mark.parametrize("release", ["symserve", "1.2", "a" * 53])
def test_any_release_name_makes_valid_objects(cluster, release):
    namespace = cluster.restricted_namespace(f"name-{len(release)}")
    objects = render({}, profile("everything"), namespace, release=release)
    assert cluster.create(*objects.values()).stdout.count(" created\n") == len(objects)
