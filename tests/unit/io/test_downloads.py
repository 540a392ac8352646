import hashlib
import io
import shutil
import tarfile
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest

from heatbox import HeatboxError
from heatbox.data.datasets import cub, voc
from heatbox.io.downloads import Archive
from tests.helpers import fakes

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def archive(tmp_path):
    fakes.write_cub(tmp_path / "source")
    path = Path(shutil.make_archive(tmp_path / "site/cub", "gztar", tmp_path / "source"))
    return path.rename(path.with_name("CUB_200_2011.tgz"))


@pytest.fixture
def served_source(archive, monkeypatch):
    """Return a source whose archive is on a local server."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=archive.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{archive.name}"
        md5 = hashlib.md5(archive.read_bytes()).hexdigest()
        yield replace(cub.SOURCE, archives=(Archive(archive.name, url, md5),))
        server.shutdown()


def test_download_shows_progress_and_is_cached(served_source, archive, capsys):
    directory = served_source.locate(None, download=True)
    assert "100%" in capsys.readouterr().err
    assert len(cub.CUBCatalog(directory).samples("test")) == 6
    archive.unlink()
    assert served_source.locate(None, download=True) == directory


def test_download_with_wrong_checksum_is_not_cached(served_source, archive):
    content = archive.read_bytes()
    archive.write_text("<html>Moved</html>")
    with pytest.raises(HeatboxError, match=r"MD5.*get CUB_200_2011\.tgz"):
        served_source.locate(None, download=True)
    archive.unlink()
    with pytest.raises(HeatboxError, match="404"):
        served_source.locate(None, download=True)
    archive.write_bytes(content)
    assert (served_source.locate(None, download=True) / "images.txt").exists()


def test_locate_does_not_download_by_default(served_source, tmp_path, cache):
    with pytest.raises(HeatboxError, match=r"nowhere does not exist.*images\.txt"):
        served_source.locate(tmp_path / "nowhere")
    assert not cache.exists()


def test_local_archive_is_extracted_into_cache(archive, cache, tmp_path):
    zipped = shutil.make_archive(tmp_path / "cub", "zip", tmp_path / "source")
    for root in (archive, archive.parent, zipped):
        assert cub.SOURCE.locate(root).is_relative_to(cache)
    assert list(archive.parent.iterdir()) == [archive]


def test_voc_archives_are_extracted_into_one_directory(tmp_path):
    root = fakes.write_voc(tmp_path / "one")
    test_list = "VOCdevkit/VOC2007/ImageSets/Main/test.txt"
    fakes.write_lines(tmp_path / "two" / test_list, "000014")
    (root / "ImageSets/Main/test.txt").unlink()
    for name, part in (("VOCtrainval_06-Nov-2007", "one"), ("VOCtest_06-Nov-2007", "two")):
        shutil.make_archive(tmp_path / name, "tar", tmp_path / part)
    catalog = voc.VOCCatalog(voc.get_source(2007).locate(tmp_path))
    assert (len(catalog.samples("train")), len(catalog.samples("test"))) == (10, 1)


@pytest.mark.parametrize(
    "corrupt", [lambda _: b"<html>Sign in</html>", lambda content: content[:9000]]
)
def test_corrupt_archive_error_has_download_instructions(archive, corrupt):
    archive.write_bytes(corrupt(archive.read_bytes()))
    with pytest.raises(HeatboxError, match=r"cannot read .*CUB_200_2011\.tgz.*data\.caltech\.edu"):
        cub.SOURCE.locate(archive.parent)


def test_extraction_rejects_path_traversal(tmp_path, cache):
    with tarfile.open(tmp_path / "data.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("../../outside"), io.BytesIO())
    with pytest.raises(HeatboxError, match="outside"):
        cub.SOURCE.locate(tmp_path / "data.tar")
    assert not (cache / "outside").exists()
