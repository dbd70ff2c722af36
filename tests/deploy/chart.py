"""The chart, rendered without a cluster."""

import json
import os

from ruamel.yaml import YAML

from tests.deploy.programs import program, run
from tests.support import ROOT

CHART = ROOT / "helm/symserve"


def profile(name):
    return f"--values={CHART}/ci/{name}-values.yaml"


def helm(*arguments, **options):
    return run(program("helm"), f"--kubeconfig={os.devnull}", *arguments, **options)


def template(values, *options, release="demo", chart=CHART, check=True):
    """`values` are laid over the least that a user must give."""
    text = values if isinstance(values, str) else json.dumps(values)
    options = (profile("default"), *options, "--values=-")
    return helm("template", release, chart, *options, input=text, check=check)


def render(values=None, *options, **named):
    return by_kind(YAML(typ="safe").load_all(template(values or {}, *options, **named).stdout))


def by_kind(documents):
    """The dashboard, which is a second ConfigMap, goes by that word."""
    return {
        "dashboard" if each["metadata"]["name"].endswith("-dashboard") else each["kind"]: each
        for each in filter(None, documents)
    }


def pod_spec(objects):
    return objects["Deployment"]["spec"]["template"]["spec"]
