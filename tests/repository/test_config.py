import re
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from symserve.cli.config_reader import read_config
from symserve.config import Config, ModelSettings
from symserve.errors import SymserveError
from symserve.limits import Limits
from tests.support import ROOT

TEXT = """\
paths: [models]
port: 9000
threads: 2
watch: off
monitor: {interval: 5}
limits:
models:
  7:
    device: cpu
    threads: 1
    shapes: {data: [N, 3, 224, 224]}
    labels: [no, yes, 0]
    monitor: {pattern: fc.*}
"""


@pytest.fixture
def read(tmp_path):
    def reading(text, flags=None, encoding="utf-8", **environment):
        (tmp_path / "symserve.yaml").write_bytes(text.encode(encoding))
        return read_config(tmp_path / "symserve.yaml", flags, environment)

    return reading


def test_a_model_inherits_what_it_does_not_set(read, tmp_path):
    config = read(TEXT)
    assert (config.paths, config.watch) == ((tmp_path / "models",), False)
    own, other = config.settings_for("7"), config.settings_for("other")
    assert (own.threads, own.monitor.interval, own.monitor.pattern) == (1, 5, "fc.*")
    assert (own.shapes, own.labels) == ({"data": ("N", 3, 224, 224)}, ("no", "yes", "0"))
    assert (other.threads, other.monitor.interval, other.monitor.pattern) == (2, 5, None)


def test_flags_beat_variables_which_beat_the_file(read):
    config = read(
        TEXT,
        {"threads": 4, "monitor": {"enabled": False}},
        SYMSERVE_THREADS="3",
        SYMSERVE_PORT="9001",
        SYMSERVE_PATHS="a:/b",
        SYMSERVE_LIMITS_BODY_BYTES="1000",
        SYMSERVE_LOG_LEVEL="DEBUG",
        SYMSERVE_HOST="",
    )
    assert (config.port, config.threads, config.limits.body_bytes) == (9001, 4, 1000)
    assert (config.host, config.log_level) == ("127.0.0.1", "debug")
    assert config.paths == (Path.cwd() / "a", Path("/b"))
    own = config.settings_for("7")
    assert (own.threads, own.monitor.enabled, own.monitor.pattern) == (4, False, "fc.*")


def test_the_variables_of_sagemaker_and_kubernetes(read):
    links = {"SYMSERVE_PORT": "tcp://10.0.0.1:80", "SYMSERVE_SERVICE_HOST": "10.0.0.1"}
    assert read("", **links, SYMSERVE_CACHE_DIR="/cache") == Config()
    assert read(TEXT, SAGEMAKER_BIND_TO_PORT="8085", SYMSERVE_PORT="1").port == 8085
    assert read(TEXT, {"port": 0}, SAGEMAKER_BIND_TO_PORT="8085").port == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(read, encoding):
    assert read(TEXT.replace("\n", " \r\n\r\n"), encoding=encoding) == read(TEXT)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prot: 1", "unknown key 'prot'; did you mean 'port'?"),
        ("Log-Level: info", "did you mean 'log_level'?"),
        ("body_bytes: 1", "did you mean 'limits.body_bytes'?"),
        ("labels: a.txt", "did you mean 'models.NAME.labels'?"),
        ("models: {a: {preprocessing: {corp: 1}}}", "'models.a.preprocessing.corp'; did you"),
        ("limits: {zzz: 1}", "the keys here are body_bytes,"),
        ("models: {a: {threads: 0}}", "models.a.threads: Expected int >= 1"),
        ("models: {a: {device: tpu}}", "models.a: unknown device 'tpu'"),
        ("models: {a: {shapes: {x: 'N,3'}}}", "write a list in brackets"),
        ("monitor: {pattern: (}", "pattern '(' is wrong"),
        ("log_format: xml", "log_format must be one of text, json"),
        ("port: 1\nport: 2", "line 2: found duplicate key"),
        ("a:\n\tb: 1", "line 2"),
        ("- a", "must hold keys"),
        ("host: !!python/name:os.system", "could not determine a constructor"),
        ("[" * 2000, "symserve.yaml"),
        ("#" * (2 << 20), "larger than the limit"),
        ("model_control: true", "needs a key"),
        ("tls_key: a.pem", "needs tls_cert"),
    ],
    ids=lambda text: text[:30],
)
def test_mistakes_are_named(read, text, message):
    with pytest.raises(SymserveError, match=re.escape(message)):
        read(text)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("SYMSERVE_API_KEY", "secret", "did you mean SYMSERVE_API_KEYS?"),
        ("SYMSERVE_API_KEYS", "", "not empty"),
        ("SYMSERVE_API_KEYS_FILE", "", "SYMSERVE_API_KEYS_FILE"),
        ("SYMSERVE_PORT", "http", "SYMSERVE_PORT: port: Expected int"),
    ],
)
def test_mistakes_in_variables(read, name, value, message):
    with pytest.raises(SymserveError, match=re.escape(message)):
        read("", **{name: value})


def test_keys(read, tmp_path):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbfone \r\n\r\n# retired\r\ntwo")
    config = read("api_keys_file: keys", SYMSERVE_API_KEYS="three, four\n")
    assert set(config.api_keys) == {"one", "two", "three", "four"}
    (tmp_path / "keys").write_text("\n")
    with pytest.raises(SymserveError, match="holds no key"):
        read("api_keys_file: keys")


KEYS = [name for kind in (Config, ModelSettings, Limits) for name in kind.__struct_fields__]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=6,
)


@given(st.dictionaries(st.sampled_from(KEYS).filter("api_keys_file".__ne__), VALUES, max_size=2))
def test_any_tree_is_read_or_refused(tree):
    with suppress(SymserveError):
        config = read_config(flags=tree, environment={})
        assert msgspec.convert(config.port, int) in range(65536)


@pytest.mark.parametrize("file", sorted(ROOT.glob("configs/symserve*.yaml")), ids=lambda f: f.name)
def test_examples_are_valid(file, tmp_path):
    (tmp_path / "keys").write_text("key")
    assert read_config(file, environment={"SYMSERVE_API_KEYS_FILE": str(tmp_path / "keys")}).paths


def test_every_key_is_in_the_manual():
    page = (ROOT / "docs/configuration.md").read_text("utf-8")
    assert [
        key
        for key in Config.__struct_fields__ + ModelSettings.__struct_fields__
        if f"`{key}`" not in page
    ] == []
