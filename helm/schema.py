"""Writes the chart's values.schema.json, from its values.yaml and the server's configuration.

python -m helm.schema
"""

import json
from pathlib import Path

import msgspec
from ruamel.yaml import YAML

from symserve.config import Config

CHART = Path(__file__).parent / "symserve"
#: The chart sets these, keeps them in a Secret, or leaves them to the ingress.
RESERVED = ("paths", "host", "port", "device", "api_keys", "api_keys_file", "tls_cert", "tls_key")

TEXT, OBJECT = {"type": "string"}, {"type": "object"}
TYPES = {bool: "boolean", int: "integer", str: "string"}


def keys(**properties):
    return OBJECT | {"additionalProperties": False, "properties": properties}


def only(*names):
    """One of Kubernetes' own objects, whose values the API server checks."""
    return keys(**{name: {} for name in names})


def map_of(value):
    return OBJECT | {"additionalProperties": value}


def list_of(item):
    return {"type": "array", "items": item}


def matching(pattern):
    return TEXT | {"pattern": pattern}


def at_least(minimum):
    return {"type": "integer", "minimum": minimum}


QUANTITIES = map_of({"type": ["string", "number"]})
COUNT_OR_PERCENT = {"type": ["integer", "string"], "minimum": 0, "pattern": "^[0-9]+%$"}
ADDRESS = matching(r"^((s3|gs|az)://[^/].*|https?://[^/\s]+/[^?#]*[^/?#]([?#].*)?)$")

#: By full or last name, wherever the default alone does not say enough.
RULES = {
    "labels": map_of(TEXT),
    "annotations": map_of(TEXT),
    "tolerations": list_of(only("key", "operator", "value", "effect", "tolerationSeconds")),
    "image.pullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
    "image.pullSecrets": list_of(TEXT),
    "models.paths": list_of(matching("^/")),
    "models.downloads": map_of(ADDRESS) | {"propertyNames": matching(r"^\w[\w.-]*$")},
    "config": {"$ref": "#/definitions/Config"},
    "resources": keys(requests=QUANTITIES, limits=QUANTITIES),
    "autoscaling.minReplicas": at_least(1),
    "autoscaling.queueDepth": {"type": "number", "minimum": 0},
    "rollout.maxSurge": COUNT_OR_PERCENT,
    "rollout.maxUnavailable": COUNT_OR_PERCENT,
    "rollout.startupSeconds": at_least(1),
    "rollout.preStopSeconds": at_least(1),
    "service.type": {"enum": ["ClusterIP", "NodePort", "LoadBalancer"]},
    "service.port": at_least(1) | {"maximum": 65535},
    "networkPolicy.from": list_of(only("podSelector", "namespaceSelector", "ipBlock")),
    "test.requests": map_of(OBJECT),
    "podSecurityContext": only(
        *("runAsUser", "runAsGroup", "runAsNonRoot", "fsGroup", "fsGroupChangePolicy", "sysctls"),
        *("supplementalGroups", "supplementalGroupsPolicy", "seccompProfile", "appArmorProfile"),
        *("seLinuxOptions", "seLinuxChangePolicy"),
    ),
    "podAnnotations": map_of(TEXT),
    "podLabels": map_of(TEXT),
    "nodeSelector": map_of(TEXT),
    "affinity": only("nodeAffinity", "podAffinity", "podAntiAffinity"),
    "spreadOver": list_of(TEXT),
    "env": list_of(only("name", "value", "valueFrom")),
    "volumes": list_of(OBJECT),
    "volumeMounts": list_of(OBJECT),
}


def describe(default, *path):
    if path and (rule := RULES.get(".".join(path)) or RULES.get(path[-1])):
        return rule
    if isinstance(default, dict):
        properties = {key: describe(value, *path, key) for key, value in default.items()}
        # Helm drops a key that is left blank, with its default: `replicas:` would come to 0.
        return keys(**properties) | {"required": list(default)}
    return at_least(0) if type(default) is int else {"type": TYPES[type(default)]}


def server_definitions():
    _, definitions = msgspec.json.schema_components(
        [Config], ref_template="#/definitions/{name}", schema_hook=lambda _: dict(TEXT)
    )
    for name in RESERVED:
        del definitions["Config"]["properties"][name]
    for name, definition in definitions.items():
        for field in definition["properties"].values():
            field.pop("default", None)
        definitions[name] = keys(**definition["properties"])
    return definitions


def schema():
    values = describe(YAML(typ="safe").load(CHART / "values.yaml"))
    values["properties"] |= {"global": OBJECT, "enabled": {"type": "boolean"}}  # as a subchart
    head = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Written by `python -m helm.schema`",
    }
    return head | values | {"definitions": server_definitions()}


if __name__ == "__main__":
    (CHART / "values.schema.json").write_text(json.dumps(schema(), indent=1) + "\n", "utf-8")
