"""As much of a kubelet as it takes to run the chart's rendered pods."""

import json
import math
import os
import re
import signal
import time
from contextlib import contextmanager, suppress

from tests.deploy.image import Image, sandbox
from tests.deploy.programs import free_port, program, run, running, wait_for
from tests.support import Server


def expand(text, environment):
    """Kubernetes' rule for commands and arguments: $(NAME) is a variable, and $$ is $."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else environment.get(m[1], m[0]), text
    )


class Container(Server):
    """A server in a sandbox."""

    def __init__(self, process, port, log, info):
        self.process, self.port, self._log, self._info = process, port, log, info
        self.tls, self.headers = None, {}

    @property
    def log(self):
        return self._log.read_text()

    def answers(self, path):
        assert self.process.poll() is None, self.log
        with suppress(OSError):
            return 200 <= self.request("GET", path)[0] < 400
        return False

    def wait_until(self, path):
        wait_for(lambda: self.answers(path), lambda: self.log)

    @property
    def pid(self):
        return json.loads(self._info.read_text())["child-pid"]

    def stop(self, seconds):
        os.kill(self.pid, signal.SIGTERM)
        assert self.process.wait(seconds) == 0, self.log
        assert "Traceback" not in self.log


@contextmanager
def started(folder, port, command, *arguments, **mounts):
    log, info = folder / f"{port}.log", folder / f"{port}.json"
    with info.open("w") as file:
        words = sandbox(command, *arguments, **mounts, options=["--info-fd", file.fileno()])
        with running(log, *words, pass_fds=[file.fileno()]) as process:
            yield Container(process, port, log, info)


class Pod:
    """`secrets` and `claims` are the namespace's, by name: dictionaries of text, and folders."""

    def __init__(self, spec, objects, image, folder, secrets=None, claims=None):
        self.spec, self.objects, self.image, self.folder = spec, objects, image, folder
        self.secrets, self.claims = secrets, claims
        (self.main,) = spec["containers"]
        folder.mkdir()
        self.volumes = {each["name"]: self._volume(each) for each in spec.get("volumes", ())}

    def _volume(self, volume):
        match volume:
            case {"persistentVolumeClaim": {"claimName": name}}:
                return self.claims[name]
            case {"configMap": {"name": name}}:
                assert name == self.objects["ConfigMap"]["metadata"]["name"]
                files = self.objects["ConfigMap"]["data"]
            case {"secret": {"secretName": name, "items": items}}:
                files = {item["path"]: self.secrets[name][item["key"]] for item in items}
            case {"emptyDir": _}:
                files = {}
        folder = self.folder / volume["name"]
        folder.mkdir()
        for name, text in files.items():
            (folder / name).write_text(text, "utf-8")
        return folder

    def _environment(self, container):
        for source in container.get("envFrom", ()):
            yield from self.secrets[source["secretRef"]["name"]].items()
        for variable in container.get("env", ()):
            match variable.get("valueFrom"):
                case None:
                    value = variable["value"]
                case {"secretKeyRef": {"name": name, "key": key}}:
                    value = self.secrets[name][key]
                case {"resourceFieldRef": {"resource": "requests.cpu"}}:
                    value = str(math.ceil(container["resources"]["requests"]["cpu"]))
            yield variable["name"], value

    def _setting(self, container):
        """The arguments of `sandbox`."""
        image = self.image
        if container["image"].startswith("rclone/"):
            image = Image({"/rclone/rclone": program("rclone")}, {"PATH": "/rclone"})
        own = dict(self._environment(container))
        words = [*container.get("command", image.entrypoint), *container["args"]]
        readable, writable = dict(image.files), {}
        for mount in container.get("volumeMounts", ()):
            folder = self.volumes[mount["name"]] / mount.get("subPath", "")
            (readable if mount.get("readOnly") else writable)[mount["mountPath"]] = folder
        user = [self.spec["securityContext"][key] for key in ("runAsUser", "runAsGroup")]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        mounts = {"readable": readable, "writable": writable, "noexec": writable.values()}
        return [expand(word, own) for word in words], image.env | own, user, mounts

    def complete(self, container, check=True):
        command, environment, user, mounts = self._setting(container)
        return run(*sandbox(command, environment, user, **mounts), check=check)

    @contextmanager
    def started(self):
        """The server, moved to a free port on loopback, once the init containers are done."""
        for container in self.spec.get("initContainers", ()):
            self.complete(container)
        command, environment, user, mounts = self._setting(self.main)
        (declared,) = self.main["ports"]
        port = free_port()
        command[command.index("--host=0.0.0.0")] = "--host=127.0.0.1"
        command[command.index(f"--port={declared['containerPort']}")] = f"--port={port}"
        with started(self.folder, port, command, environment, user, **mounts) as server:
            yield server

    def probe(self, kind):
        request = self.main[f"{kind}Probe"]["httpGet"]
        assert request["port"] == self.main["ports"][0]["name"]
        return request["path"]

    @contextmanager
    def ready(self):
        with self.started() as server:
            server.wait_until(self.probe("startup"))
            assert server.answers(self.probe("readiness"))
            assert server.answers(self.probe("liveness"))
            yield server

    def terminate(self, server, meanwhile):
        """The preStop sleep, then SIGTERM, and an exit within the grace period."""
        sleep = self.main["lifecycle"]["preStop"]["sleep"]["seconds"]
        end_of_sleep = time.monotonic() + sleep
        meanwhile()
        time.sleep(max(0, end_of_sleep - time.monotonic()))
        server.stop(self.spec["terminationGracePeriodSeconds"] - sleep)
