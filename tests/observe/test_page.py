"""The status page, in a real browser."""

import base64
import contextlib
import os
import shutil
import sys
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest

from envpool_mgr import Command
from envpool_mgr.testing import FaultInjector
from tests.support import stub, until
from tests.support.envs import Puppet, segfault
from tests.support.pages import fetch

MARKUP = "<img src=x onerror=document.title='owned'></pre><script>document.title='owned'</script>"


@pytest.fixture
def browser(tmp_path):
    webdriver = pytest.importorskip("selenium.webdriver")
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("it needs a browser: apt-get install chromium chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "no-proxy-server"]
    flags += ["disable-background-networking", "disable-component-update", "disable-sync"]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    for flag in [*flags, f"user-data-dir={tmp_path}/browser"] + ["no-sandbox"] * (
        os.geteuid() == 0
    ):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.mark.slow
def test_it_refreshes_by_itself_and_shows_server_output_as_text(
    browser, make_pool, make_env, tmp_path
):
    noisy = f"import os, sys; print({MARKUP!r}, flush=True); os.execv(sys.argv[1], sys.argv[1:])"
    argv = [sys.executable, "-c", noisy, *stub.SERVER, "{port}", tmp_path]
    pool = make_pool(Command(argv, probe=stub.ask), size=2, name="sim")
    url = pool.serve_metrics().removesuffix("metrics")
    browser.get(url)

    def js(expression):
        return browser.execute_script(f"return {expression}")

    def until_shown(text):
        until(lambda: text in js("document.body.innerText"), what=lambda: browser.page_source)

    until_shown("2 of 2 ready")
    env = make_env(stub.Client, pool=pool)
    env.reset()
    FaultInjector(pool).kill()
    env.step(0)
    with pool.lease(holder=MARKUP):
        until_shown("1 of 1 episodes cut (100.0%)")
        until_shown(f"{MARKUP} in process")
    until_shown("restart, exited: was killed by SIGKILL")
    js("document.querySelectorAll('details').forEach(each => each.open = true)")
    until(lambda: MARKUP not in js("document.querySelector('table').innerText"))
    until_shown(MARKUP)  # so what is open has stayed open
    assert js("document.querySelectorAll('table rect.ready').length") == 3
    assert (js("document.images.length"), browser.title) == (0, "sim · envpool-mgr")
    assert set(js("performance.getEntriesByType('resource').map(each => each.name)")) == {url}
    assert [line for line in browser.get_log("browser") if url in line["message"]] == []
    pool.close()
    until_shown("The pool does not answer")


@pytest.mark.slow
def test_in_a_stall_its_cause_comes_first(browser, make_pool, make_env, tmp_path):
    pool = make_pool(name="sim")
    env = make_env(stub.Client, pool=pool)
    env.reset()
    browser.get(pool.serve_metrics().removesuffix("metrics"))

    def lines():
        return browser.execute_script("return document.body.innerText").split("\n\n")

    assert lines()[1].startswith("No time lost in ")
    (tmp_path / "no-boot").touch()
    FaultInjector(pool).kill()
    env.step(0)
    with ThreadPoolExecutor() as threads, contextlib.ExitStack() as stack:
        stack.callback((tmp_path / "no-boot").unlink)
        threads.submit(env.reset)
        until(lambda: "waits for an instance" in lines()[1], what=lines)
        browser.save_screenshot(tmp_path / "stall.png")
        name, cause, cost, *_ = lines()
    assert (name, cause[:12], cost[:11]) == ("sim", "Stalled for ", "Time lost: ")
    assert "Slot 0 has been down for" in cause
    assert "was killed by SIGKILL" in cause


def test_it_is_not_shown_under_a_strange_name_or_without_its_token(make_pool):
    pool = make_pool()
    with pytest.raises(urllib.error.HTTPError, match="403"):
        fetch(pool.serve_metrics().removesuffix("metrics"), {"Host": "example.invalid"})
    url = pool.serve_metrics(token="sesame").removesuffix("metrics")
    with pytest.raises(urllib.error.HTTPError, match="401"):
        fetch(url)
    password = base64.b64encode(b"anyone:sesame").decode()
    assert "1 of 1 ready" in fetch(url, {"Authorization": f"Basic {password}"})


def test_an_env_without_a_pool_has_one_too(make_env):
    env = make_env(Puppet)
    env.reset()
    env.step(segfault)
    url = env.serve_metrics().removesuffix("metrics")
    until(lambda: "fault, crash" in fetch(url))
