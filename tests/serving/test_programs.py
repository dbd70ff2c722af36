"""Other people's programs against a real server. Each is skipped where it is not installed."""

import csv
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.serving.conftest import one, program, saved
from tests.serving.wire import body_of
from tests.support import DIGITS, serving

JAVA = """
import java.net.URI;
import java.net.http.*;
import java.io.ByteArrayInputStream;

class Client {
    public static void main(String[] given) throws Exception {
        var client = HttpClient.newHttpClient();  // offers an upgrade to HTTP/2
        var sized = HttpRequest.BodyPublishers.ofString(given[1]);
        var chunked = HttpRequest.BodyPublishers.ofInputStream(
            () -> new ByteArrayInputStream(given[1].getBytes()));
        for (var body : java.util.List.of(sized, chunked))
            for (var expect : java.util.List.of(false, true)) {
                var request = HttpRequest.newBuilder(URI.create(given[0]));
                request.expectContinue(expect).POST(body);
                var reply = client.send(request.build(), HttpResponse.BodyHandlers.ofString());
                System.out.println(reply.body());
            }
    }
}
"""


def run(*command, cwd=None):
    direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, cwd=cwd, env=direct, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def values(lines):
    return [json.loads(line)["outputs"][0]["data"] for line in lines.splitlines()]


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--http1.0"],
        ["--http2"],
        ["--compressed"],
        ["-H", "Transfer-Encoding: chunked"],
        ["-H", "Expect: 100-continue", "--expect100-timeout", "900"],
    ],
    ids=str,
)
def test_curl(server, options):
    url = f"{server.url}/v2/models/FP32/infer"
    printed = run(program("curl"), "-sSw", r"\n", *options, "-d", body_of(3).decode(), url, url)
    assert values(printed) == [[3], [3]]


def test_curl_reads_a_refusal_in_the_middle_of_an_upload(server, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(200 << 20)
    upload = ["-H", "Expect:", "-T", file.name, f"{server.url}/predictions/FP32"]
    assert json.loads(run(program("curl"), "-sS", *upload))["code"] == 413


def test_javas_client(server, tmp_path):
    program("javac")
    (tmp_path / "Client.java").write_text(JAVA)
    url, body = f"{server.url}/v2/models/FP32/infer", json.dumps(one("FP32", [1, 1], [3]))
    assert values(run(program("java"), tmp_path / "Client.java", url, body)) == [[3]] * 4


def test_kserves_client(server):
    python = os.environ.get("KSERVE_PYTHON") or pytest.skip("needs KSERVE_PYTHON, with kserve")
    printed = run(python, Path(__file__).with_name("kserve_client.py"), server.url)
    seen = json.loads(printed.splitlines()[-1])
    assert (seen["live"], seen["ready"], seen["models"]) == (True, True, [True, False])
    assert seen["json"] == seen["binary"] == ["7", [[1.5], [-2]]]
    assert "expected INT8" in seen["error"]


@pytest.mark.parametrize("options", [["-m", "digits", "-b", 4], ["-m", "sixteen"]], ids=str)
def test_perf_analyzer(server, tmp_path, options):
    brief = ["--measurement-interval", 200, "--stability-percentage", 999]
    report = ["-u", f"127.0.0.1:{server.port}", "-f", tmp_path / "report.csv"]
    printed = run(program("perf_analyzer"), *options, *brief, *report)
    (row,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(row["Inferences/Second"]) > 0
    assert "Execution count" in printed, "it did not read the server's statistics"


def test_schemathesis_finds_no_fault(tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    command = [program("schemathesis"), "run", "--checks", f"{checks},response_schema_conformance"]
    command += ["--seed", 1, "--max-examples", os.environ.get("FUZZ_EXAMPLES", 5)]
    command += ["--phases", "examples,coverage,fuzzing", "--request-timeout", 30]
    with serving(DIGITS, *saved(tmp_path, "FP32", "BYTES"), key="k") as server:
        run(*command, "-H", "Authorization: Bearer k", f"{server.url}/openapi.json", cwd=tmp_path)
        assert server.metric("symserve_requests_total", model="FP32") > 0
