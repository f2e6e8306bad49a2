"""Downloads, from a mirror on loopback that serves a model's description and files, and no other listing."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.commands import assert_bad_input

NAME, COMMIT = "some/model", "a" * 40
SMALL = {"config.json", "tokenizer.json"}
SHARDS = {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"}
OTHERS = {"pytorch_model.bin", "modeling.py", "README.md", "onnx/config.json", "custom_generate/generate.py"}


class Mirror(BaseHTTPRequestHandler):
    """Each file holds its own name, unless it is given other contents."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        file = path.removeprefix(f"/{NAME}/resolve/{COMMIT}/")
        if path.removesuffix("/revision/main") == f"/api/models/{NAME}":
            siblings = [{"rfilename": name} for name in self.server.files]
            self.answer(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode())
        elif file in self.server.files - self.server.withheld:
            self.answer(200, self.server.contents.get(file, file).encode())
        else:
            self.answer(404, b"")

    do_HEAD = do_GET

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        if NAME not in self.path:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files, server.withheld, server.contents = SMALL | SHARDS | OTHERS, set(), {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        yield server
        server.shutdown()


def disconnect(mirror):
    mirror.shutdown()
    mirror.server_close()


@pytest.fixture
def locate(python, mirror):
    """In a process of its own, since the Hub client reads its settings on import."""

    def run(**options):
        return python("-c", f"from simulator.models.sources import locate; print(locate({NAME!r}, **{options}).folder)")

    return run


def files_of(result, config="config.json"):
    assert result.returncode == 0, result.stderr
    folder = Path(result.stdout.strip())
    files = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert all((folder / file).read_text() == (config if file == "config.json" else file) for file in files)
    return files


def test_each_download_adds_only_what_it_needs(locate):
    assert files_of(locate(weights=False)) == SMALL
    assert files_of(locate()) == SMALL | SHARDS
    assert files_of(locate(trusted=True)) == SMALL | SHARDS | {"modeling.py", "custom_generate/generate.py"}


def test_pickled_weights_are_fetched_where_there_are_no_others(locate, mirror):
    mirror.files -= SHARDS
    assert files_of(locate()) == SMALL | {"pytorch_model.bin"}


@pytest.mark.parametrize(
    ("named", "files"),
    [
        ("own.safetensors", {"own.safetensors"}),
        ("own.safetensors.index.json", {"own.safetensors.index.json", "own-1.safetensors", "own-2.safetensors"}),
    ],
)
def test_the_weights_that_the_config_names_are_fetched_and_found_again(locate, mirror, named, files):
    mirror.files |= files
    config = mirror.contents["config.json"] = json.dumps({"transformers_weights": named})
    assert files_of(locate(), config) == SMALL | files
    disconnect(mirror)
    assert files_of(locate(), config) == SMALL | files


def test_a_downloaded_model_needs_no_hub(locate, mirror):
    locate()
    disconnect(mirror)
    assert files_of(locate()) == SMALL | SHARDS


def test_a_model_cached_without_weights_still_needs_the_hub(locate, mirror):
    locate(weights=False)
    disconnect(mirror)
    assert files_of(locate(weights=False)) == SMALL
    assert "InputError: The Hub cannot be reached" in locate().stderr


def test_a_download_cut_short_names_the_file_and_is_not_taken_for_cached(locate, mirror):
    mirror.withheld = {"tokenizer.json"}
    assert f"InputError: The Hub lists {NAME}, but does not serve /{NAME}/resolve/{COMMIT}/tokenizer" in locate().stderr
    disconnect(mirror)
    assert "InputError: The Hub cannot be reached" in locate().stderr


def test_a_repository_without_a_config_is_refused(locate, mirror):
    mirror.files -= {"config.json"}
    assert f"InputError: {NAME} has no config.json" in locate().stderr


@pytest.mark.slow
@pytest.mark.parametrize(("listening", "words"), [(True, ["Unknown model", "no/body"]), (False, ["cannot be reached"])])
def test_an_unknown_model_is_told_from_an_unreachable_hub(python, tmp_path, mirror, listening, words):
    if not listening:
        disconnect(mirror)
    assert_bad_input(python("-m", "tracereel", "offload", "no/body", "-o", tmp_path / "run.jsonl"), *words)
