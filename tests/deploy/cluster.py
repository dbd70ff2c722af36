"""A real API server and its controllers, on loopback. With no kubelet, pods stay Pending."""

import json
import os
import secrets
from contextlib import ExitStack, contextmanager

from tests.deploy.programs import free_port, program, run, running, wait_for


def custom_resource(kind):
    """A stand-in for the Prometheus Operator's definition, which takes any spec."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    spec = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    schema = {"type": "object", "required": ["spec"], "properties": {"spec": spec}}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [version],
        },
    }


class Cluster:
    def __init__(self, folder):
        self.folder = folder

    def _call(self, name, *arguments, **options):
        # Nothing of the developer's own clusters is inherited.
        environment = {"HOME": str(self.folder), "PATH": os.environ["PATH"]}
        kubeconfig = f"--kubeconfig={self.folder}/kubeconfig"
        return run(program(name), kubeconfig, *arguments, env=environment, **options)

    def helm(self, *arguments, **options):
        return self._call("helm", *arguments, **options)

    def kubectl(self, *arguments, **options):
        return self._call("kubectl", *arguments, **options)

    def create(self, *objects, **options):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return self.kubectl("create", "--filename=-", input=text, **options)

    def get(self, kinds, namespace):
        return json.loads(self.kubectl("get", kinds, "-n", namespace, "-o=json").stdout)["items"]

    def restricted_namespace(self, name):
        labels = {f"pod-security.kubernetes.io/{m}": "restricted" for m in ("enforce", "warn")}
        metadata = {"name": name, "labels": labels}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        wait_for(lambda: self.get("serviceaccounts", name))
        return f"--namespace={name}"


def write_credentials(folder, server):
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    run(program("openssl"), "genrsa", "-out", folder / "accounts.key", "2048")
    cluster = {"server": server, "certificate-authority": f"{folder}/certs/apiserver.crt"}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    (folder / "kubeconfig").chmod(0o600)


@contextmanager
def started_cluster(folder):
    client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port = free_port()
    write_credentials(folder, f"https://127.0.0.1:{port}")
    cluster = Cluster(folder)
    with ExitStack() as stack:

        def start(name, flags):
            log = folder / f"{name}.log"
            stack.enter_context(running(log, program(name), *flags.split(), cwd=folder, env={}))
            return log

        start(
            "etcd",
            f"""--data-dir=etcd --listen-client-urls={client} --advertise-client-urls={client}
            --listen-peer-urls={peer} --initial-advertise-peer-urls={peer}
            --initial-cluster=default={peer}""",
        )
        log = start(
            "kube-apiserver",
            f"""--etcd-servers={client} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
            --secure-port={port} --endpoint-reconciler-type=none --cert-dir=certs
            --token-auth-file=tokens.csv --authorization-mode=RBAC
            --service-cluster-ip-range=10.0.0.0/24 --service-account-issuer=https://127.0.0.1:{port}
            --service-account-key-file=accounts.key
            --service-account-signing-key-file=accounts.key""",
        )
        wait_for(
            lambda: cluster.kubectl("get", "--raw=/readyz", check=False).stdout == "ok",
            log.read_text,
        )
        start(
            "kube-controller-manager",
            """--kubeconfig=kubeconfig --secure-port=0 --leader-elect=false
            --controllers=deployment,replicaset,serviceaccount""",
        )
        runtime = {"kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "nvidia"}
        cluster.create(
            custom_resource("ServiceMonitor"),
            custom_resource("PrometheusRule"),
            {"apiVersion": "node.k8s.io/v1", **runtime},
        )
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all", "--timeout=120s")
        yield cluster
