"""Compressed files are read like plain ones, and text is decoded by one call to chardet."""

from compression import bz2, gzip, lzma, zstd

import pytest

from bharal import InputError
from bharal.io import source
from bharal.io.reader import read_sheet
from bharal.io.source import ReadOptions
from bharal.io.truth_tables import ColumnSelection, read_truth_table

CODECS = {".gz": gzip, ".GZ": gzip, ".bz2": bz2, ".Xz": lzma, ".zst": zstd}
CSV = b"x,y\n" + b"".join(b"%d,%d\n" % (x, x * x) for x in range(200))


@pytest.mark.parametrize("suffix", CODECS)
def test_compressed_table_is_read(tmp_path, suffix):
    path = tmp_path / f"table.csv{suffix}"
    path.write_bytes(CODECS[suffix].compress(CSV))
    assert read_sheet(path, print, ReadOptions()).read_numbers("y").tolist() == [
        x * x for x in range(200)
    ]


@pytest.mark.parametrize("suffix", CODECS)
def test_compressed_truth_file_keeps_its_format(tmp_path, suffix):
    path = tmp_path / f"and.truth{suffix}"
    path.write_bytes(CODECS[suffix].compress(b"1000\n"))
    _, outputs = read_truth_table(path, ColumnSelection(), print, ReadOptions())
    assert [column.tolist() for column in outputs.columns.values()] == [[0, 0, 0, 1]]


@pytest.mark.parametrize("suffix", CODECS)
def test_damaged_file_raises_input_error(tmp_path, suffix):
    path = tmp_path / f"table.csv{suffix}"
    content = CODECS[suffix].compress(CSV)
    for damaged in (content[:-20], content[:12] + b"\xff" * 40 + content[52:], CSV):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=f"damaged, or is not a {suffix.lower()} file"):
            read_sheet(path, print, ReadOptions())


@pytest.mark.parametrize("suffix", CODECS)
def test_size_limit_applies_after_decompression(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(source, "MAX_FILE_BYTES", 1000)
    path = tmp_path / f"table.csv{suffix}"
    path.write_bytes(CODECS[suffix].compress(b"1,2\n" * 1000))
    with pytest.raises(InputError, match="Give a sample of its rows"):
        read_sheet(path, print, ReadOptions())


@pytest.mark.parametrize("name", ["größe", "T °C", "µg", "m²", "año", "prix €"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_file_is_decoded(read, name, encoding):
    assert read(f"{name},y\r\n1,2\r\n".encode(encoding), notices := []) == {name: [1], "y": [2]}
    assert len(notices) == (encoding == "cp1252")
