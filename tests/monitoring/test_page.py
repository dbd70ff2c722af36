"""The status page, in a real Chromium."""

import re
import shutil

import numpy as np
import onnx
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.monitoring.conftest import AWKWARD
from tests.support import DIGITS, serving

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")

KEY = "key-for-this-test"
expect.set_options(timeout=60_000)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page()
        browser.close()


def test_the_page(page, digits, held_out, logarithm, tmp_path):
    (models := tmp_path / "models").mkdir()
    shutil.copy(digits, models)
    onnx.save(logarithm, models / "<script>.onnx")
    requested, problems = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("console", lambda line: "401" in line.text or problems.append(line.text))
    with serving(
        models, "--monitor-interval", 1, "--monitor-pattern", "a|relu.*", key=KEY
    ) as server:
        response = page.goto(server.url)
        assert response.status == 401
        assert "default-src 'none'" in response.headers["content-security-policy"]
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("That key was refused")).to_be_visible()
        assert "digits" not in page.content()
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")

        expect(page.locator("#models button")).to_have_text(["<script>", "digits"])
        expect(page.locator("#request")).to_have_value(re.compile(r"\[0,0\]"))
        page.locator("#request").fill(page.locator("#request").input_value().replace("0,0", "4,-1"))
        page.get_by_text("Send JSON").click()
        expect(page.locator("#reply")).to_contain_text('"NaN"')
        expect(page.locator("#fault")).to_contain_text(f"began in {AWKWARD.strip()}")
        # The faulty layer is marked in its place, though the pattern leaves it out.
        expect(page.locator("#plot title")).to_contain_text(["x", "a", AWKWARD.strip(), "y"])
        expect(page.locator("#plot .faulty title")).to_have_text(AWKWARD.strip())
        page.get_by_label("Statistic", exact=True).select_option("max")
        x, twice, _ = (float(bar.get_attribute("height")) for bar in page.locator("rect").all())
        assert twice == pytest.approx(2 * x)

        page.get_by_role("button", name="digits").click()
        expect(page.locator("#chosen")).to_have_text("digits")
        Image.fromarray((held_out[0, 0] * 255 / 16).astype(np.uint8)).save(tmp_path / "digit.png")
        page.get_by_label("An image").set_input_files(tmp_path / "digit.png")
        names = (DIGITS / "synset.txt").read_text().split()
        label = names[np.load(DIGITS / "held_out.npz")["label"][0]]
        expect(page.locator("#reply")).to_contain_text(re.compile(rf'^200[^}}]*"{label}"'))
        expect(page.locator("#plot")).to_contain_text("relu2_output")
        expect(page.locator("#fault")).to_be_hidden()
        expect(page.locator("#models tr").last.locator("td").nth(7)).to_have_text("1")

        assert (page.title(), page.locator("script").count(), problems) == ("Symserve", 1, [])
        assert all(url.startswith(f"{server.url}/") for url in requested)
    expect(page.get_by_text("No answer from the server")).to_be_visible()
