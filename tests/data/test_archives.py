"""Archives and URLs as data roots."""

import hashlib
import io
import shutil
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from label_files import TRAIN, VAL, boxes_by_image, devkit, opened

from runner import InputError
from runner.data import archives


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        if self.path == "/missing":
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(server.claimed or len(server.body)))
        self.end_headers()
        self.wfile.write(server.body[:100])
        server.halfway.set()
        server.go_on.wait(60)
        self.wfile.write(server.body[100:])

    def log_message(self, *arguments):
        return


@pytest.fixture
def packed(tmp_path):
    devkit(tmp_path / "packed" / "pets-main" / "VOC", train=TRAIN, val=VAL)
    return lambda kind: tmp_path / shutil.make_archive(tmp_path / "pets", kind, tmp_path / "packed")


@pytest.fixture
def server(packed, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.claimed, server.requests = packed("zip").read_bytes(), None, []
        server.halfway, server.go_on = threading.Event(), threading.Event()
        server.go_on.set()
        server.url = f"http://127.0.0.1:{server.server_port}/download?id=7"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.go_on.set()
        server.shutdown()


def is_whole(root, **keys):
    source = opened(root, **keys)
    return (boxes_by_image(source.labels("train")), boxes_by_image(source.labels("val"))) == (TRAIN, VAL)


def leftovers(cache):
    return [*cache.glob("sets/*"), *cache.glob("fetched/*.partial")]


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_on_disk_is_a_root(packed, kind):
    archive = packed(kind)
    assert is_whole(archive)
    with pytest.raises(InputError, match="has the SHA-256"):
        opened(archive, sha256="0" * 64)


def test_a_url_is_fetched_once(server):
    assert is_whole(server.url) and is_whole(server.url)
    assert is_whole(server.url, sha256=hashlib.sha256(server.body).hexdigest().upper())
    assert server.requests == ["/download?id=7"]


def test_a_wrong_sha256_keeps_nothing(server, user_cache):
    with pytest.raises(InputError, match=f"has the SHA-256 {hashlib.sha256(server.body).hexdigest()}, not 000"):
        opened(server.url, sha256="0" * 64)
    assert not leftovers(user_cache)


def test_concurrent_commands_share_one_fetch(server):
    server.go_on.clear()
    with ThreadPoolExecutor(3) as pool:
        results = [pool.submit(is_whole, server.url) for _ in range(3)]
        assert server.halfway.wait(60)
        server.go_on.set()
    assert all(result.result() for result in results)
    assert len(server.requests) == 1


@pytest.mark.slow
def test_a_killed_fetch_is_begun_again(server, project, user_cache):
    server.go_on.clear()
    process = project.spawn("data", server.url)
    assert server.halfway.wait(60)
    process.kill()
    process.wait()
    assert [path.suffix for path in leftovers(user_cache)] == [".partial"]
    server.go_on.set()
    assert is_whole(server.url)
    assert [path.parent.name for path in leftovers(user_cache)] == ["sets"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"claimed": 10**6}, "cut short"),
        ({"claimed": 10**12}, "limit of 200"),
        ({"body": b"<html>"}, "not a whole zip"),
    ],
)
def test_a_bad_download_is_refused_and_not_remembered(server, user_cache, fault, message):
    good = {key: getattr(server, key) for key in fault}
    vars(server).update(fault)
    with pytest.raises(InputError, match=message):
        opened(server.url)
    assert not leftovers(user_cache)
    vars(server).update(good)
    assert is_whole(server.url)


def test_errors_name_the_cause_and_no_password(server):
    with pytest.raises(InputError, match=r"me:\*\*\*@.*404"):
        opened(f"http://me:secret@127.0.0.1:{server.server_port}/missing")
    with pytest.raises(InputError, match="only http and https"):
        opened(server.url.replace("http", "s3"))


def test_a_url_is_stored_as_written(server, project):
    config = project.json("config", "-m", "task/name=centernet", f"data/root={server.url}")
    assert server.url in str(config) and not server.requests


@pytest.mark.parametrize("name", ["../escaped.txt", "a/../../escaped.txt", "..\\escaped.txt", "{}/escaped.txt"])
def test_nothing_is_written_outside_the_folder(tmp_path, user_cache, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name.format(tmp_path), "text")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo(name.format(tmp_path)), io.BytesIO())
    for file in ("a.zip", "a.tar"):
        with pytest.raises(InputError, match="leads out of its folder"):
            opened(tmp_path / file)
    assert not [*tmp_path.rglob("escaped.txt"), *user_cache.rglob("escaped.txt"), *leftovers(user_cache)]


def test_links_are_refused(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "link", "link")
    with pytest.raises(InputError, match="is a link"):
        opened(tmp_path / "a.tar")


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_archives_have_limits(tmp_path, packed, monkeypatch, kind):
    monkeypatch.setattr(archives, "MIN_LIMIT", 1000)
    (tmp_path / "packed" / "zeros").write_bytes(bytes(3 * 10**6))
    with pytest.raises(InputError, match=r"unpacks to over the limit .*100 times its size"):
        opened(packed(kind))
    (tmp_path / "packed" / "zeros").unlink()
    monkeypatch.setattr(archives, "MAX_ENTRIES", 5)
    with pytest.raises(InputError, match="limit of 5 files"):
        opened(packed(kind))
