"""Archives and URLs as data roots."""

import gzip
import hashlib
import io
import os
import shutil
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from label_files import TRAIN, VAL, boxes_by_image, devkit, opened

from runner import InputError
from runner.config.secrets import sealed
from runner.data import archives, download, transfer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        if self.path == "/missing":
            self.send_error(404)
            return
        status, headers = server.refusals.pop(0) if server.refusals else (200, server.headers)
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.send_header("Content-Length", str(server.claimed or len(server.body)))
        self.end_headers()
        self.wfile.write(server.body[:100])
        server.halfway.set()
        with suppress(OSError):  # the client has given up
            for position in range(100, len(server.body)):
                if server.go_on.wait(server.seconds_per_byte):
                    self.wfile.write(server.body[position:])
                    break
                self.wfile.write(server.body[position : position + 1])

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
        server.refusals, server.headers, server.seconds_per_byte = [], {}, 60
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


@pytest.fixture
def other(tmp_path):
    """The bytes of a zip whose splits are the other way round."""
    devkit(tmp_path / "other", train=VAL, val=TRAIN)
    return (tmp_path / shutil.make_archive(tmp_path / "other", "zip", tmp_path / "other")).read_bytes()


@pytest.mark.parametrize("link", ["http://{}/a?token=SECRET", "http://{}/a?id=SECRET", "http://me:SECRET@{}/a"])
def test_links_that_differ_in_a_secret_keep_their_own_data(server, other, user_cache, link):
    first, second = (link.format(f"127.0.0.1:{server.server_port}").replace("SECRET", f"SECRET{n}") for n in "12")
    assert is_whole(first)
    with pytest.raises(InputError, match="Give the whole link again"):
        opened(sealed(second))
    server.body = other
    assert [is_whole(root) for root in (second, sealed(second), first, sealed(first))] == [False, False, True, True]
    assert len(server.requests) == 2
    assert not any(b"SECRET" in path.read_bytes() for path in user_cache.rglob("*") if path.is_file())


def test_a_sha256_counts_only_for_the_link_that_gave_it(server, other, caplog):
    old, new = (hashlib.sha256(body).hexdigest() for body in (server.body, other))
    assert is_whole(server.url)
    server.body = other
    with pytest.raises(InputError, match=f"has the SHA-256 {new}, not {old}"):
        opened(f"{server.url}2", sha256=old)
    assert not is_whole(server.url, sha256=new) and is_whole(server.url, sha256=old)
    server.refusals = [(403, {})]
    assert is_whole(f"{server.url}3", sha256=old) and "the cached archive" in caplog.text


@pytest.mark.parametrize("query", ["key=SECRET", "token=***"])
def test_what_the_last_release_fetched_is_found(server, user_cache, query):
    assert is_whole(server.url)
    link = f"{server.url}&{query}"
    (pointer,) = (path for path in user_cache.glob("fetched/*") if not path.suffix)
    pointer.rename(pointer.with_name(hashlib.sha256(link.encode()).hexdigest()[:32]))
    assert is_whole(link) and is_whole(sealed(link)) and len(server.requests) == 1
    if "***" in link:  # which token that was is not known
        server.refusals = [(403, {})]
        with pytest.raises(InputError, match="runner resume"):
            opened(link.replace("***", "SECRET"))


@pytest.mark.parametrize("min_age", [-1, 3600])
def test_an_archive_that_is_replaced_in_disguise_is_read_again(tmp_path, packed, monkeypatch, min_age):
    monkeypatch.setattr(download, "MIN_AGE", min_age)
    archive = packed("tar")
    before = archive.stat()
    assert is_whole(archive)
    (tmp_path / "new").write_bytes(archive.read_bytes().replace(b">dog<", b">cow<"))
    os.utime(tmp_path / "new", ns=(before.st_atime_ns, before.st_mtime_ns))
    (tmp_path / "new").replace(archive)
    assert "cow" in opened(archive).labels("train").classes


def test_a_busy_server_is_asked_again_within_a_limit(server, monkeypatch):
    pauses = []
    monkeypatch.setattr(transfer.time, "sleep", pauses.append)
    server.refusals = [(429, {"Retry-After": "30"}), (408, {}), (503, {"Retry-After": "soon"})]
    assert is_whole(server.url) and pauses == [30, 2, 4]
    server.refusals = [(429, {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"})]
    with pytest.raises(InputError, match=r"429 .*asks to wait"):
        opened(f"{server.url}2")
    server.refusals = [(502, {})] * 5
    with pytest.raises(InputError, match=r"502 .*5 times"):
        opened(f"{server.url}2")


@pytest.mark.parametrize(("kind", "compresses"), [("gztar", False), ("gztar", True), ("zip", True), ("tar", True)])
def test_content_encoding_does_not_change_the_hash(server, packed, user_cache, kind, compresses):
    archive = packed(kind)
    digest, url = hashlib.sha256(archive.read_bytes()).hexdigest(), server.url.replace("download", archive.name)
    server.body = gzip.compress(archive.read_bytes()) if compresses else archive.read_bytes()
    server.headers = {"Content-Encoding": "gzip"}
    assert is_whole(server.url, sha256=digest) and is_whole(url)
    assert [path.name for path in leftovers(user_cache)] == [digest]


@pytest.mark.parametrize(("seconds_per_byte", "message"), [(0.01, "too slow"), (60, "stalled")])
def test_a_download_that_does_not_get_on_ends(server, monkeypatch, seconds_per_byte, message):
    monkeypatch.setattr(transfer, "SPEED_SECONDS", 0.1)
    monkeypatch.setattr(transfer, "TIMEOUT", (15, 0.3 if message == "stalled" else 60))
    server.seconds_per_byte = seconds_per_byte
    server.go_on.clear()
    with pytest.raises(InputError, match=message):
        opened(server.url)


def test_a_download_that_another_has_left_hanging_is_not_waited_for(server, monkeypatch):
    monkeypatch.setattr(download, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(download, "STALL_SECONDS", 0.1)
    server.go_on.clear()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(is_whole, server.url)
        assert server.halfway.wait(60)
        with pytest.raises(InputError, match="has done nothing"):
            opened(server.url)
        server.go_on.set()
    assert first.result()


def test_utf8_names_need_no_flag(server, user_cache):
    names, packed = ["猫.jpg".encode(), "café.jpg".encode("cp437")], io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name in names:
            archive.writestr("x" * len(name), "")
    server.body = packed.getvalue().replace(b"x" * 8, names[1]).replace(b"x" * 7, names[0])
    folder = download.unpack_to_cache(server.url, None)
    assert {path.name for path in folder.iterdir()} == {"猫.jpg", "café.jpg"}

    (folder / "猫.jpg").rename(folder / names[0].decode("cp437"))  # as the last release left it
    (pointer,) = (path for path in user_cache.glob("fetched/*") if not path.suffix)
    pointer.rename(pointer.with_name(hashlib.sha256(server.url.encode()).hexdigest()[:32]))
    assert (download.unpack_to_cache(server.url, None) / "猫.jpg").exists()


@pytest.mark.parametrize("rest", [b"", b"half a header", b"x" * 2048])
def test_a_tar_that_ends_early_is_refused(packed, rest):
    archive = packed("tar")
    with tarfile.open(archive) as whole:
        last = whole.getmembers()[-1].offset
    archive.write_bytes(archive.read_bytes()[:last] + rest)
    with pytest.raises(InputError, match="Cannot unpack"):
        opened(archive)
