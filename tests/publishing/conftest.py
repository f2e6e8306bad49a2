import functools
import json
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import tracereel

MODEL = '<b>&lt;-->[red]`a`_*b*"你'
HOSTILE = '<b>&amp; --> [red]"x" `a`_ *b* </figure><script>window.hacked=1</script>\n你好 😀'


@pytest.fixture(scope="session")
def hostile_trace(recording, tmp_path_factory):
    """A real run, renamed: its model, its prompt of 10,000 characters and its tokens all look like markup."""
    lines = [json.loads(line) for line in recording("toy").read_text().splitlines()]
    for line in lines[1:]:
        if line["type"] == "run":
            line["settings"]["model"] = MODEL
        elif line["type"] == "prompt":
            line["text"] = (HOSTILE * 200)[:10_000]
        elif line["type"] == "step":
            line["token"] = "<i>-->&\n\n😀"
    path = tmp_path_factory.mktemp("hostile") / "my run.jsonl"
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


@pytest.fixture(scope="session")
def video(hostile_trace, tmp_path_factory):
    return tracereel.render(hostile_trace, tmp_path_factory.mktemp("video"), quality="preview")


@pytest.fixture(scope="session")
def browser():
    program, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs Chromium and its driver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in (
        "--headless=new",
        "--no-sandbox",  # It cannot start its sandbox as root or in a container. It opens only our own pages.
        "--disable-dev-shm-usage",
        "--disable-background-networking",
        "--disable-component-update",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--window-size=1280,1200",
    ):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium


class _Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def serve():
    """Serves a folder on loopback, without range requests, and gives its address."""
    servers = []

    def start(folder):
        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Quiet, directory=folder)))
        threading.Thread(target=servers[-1].serve_forever, daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
