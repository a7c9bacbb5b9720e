import codecs
import os
from pathlib import Path

import pytest

from jaxinfer.utils.text_files import has_byte_order_mark, read_lines, read_text

pytestmark = pytest.mark.quick

TEXT = "一个问题\nGröße 𝄞\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_every_way_of_saving_gives_the_same_text(tmp_path, mark, encoding, newline):
    path = tmp_path / "a.txt"
    path.write_bytes(mark + TEXT.replace("\n", newline).encode(encoding))
    assert read_text(path) == TEXT
    assert has_byte_order_mark(path) == bool(mark)


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("a\nb\nGröße".encode("cp1252"), 3),
        ("a\n北京".encode("gbk"), 2),
        # Its first byte is 0, so a guess from the text would take it for big-endian.
        (TEXT.encode("utf-16-le"), 1),
        (TEXT.encode("utf-32"), 1),
    ],
)
def test_other_encodings_are_refused_and_never_guessed(tmp_path, content, line):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ValueError, match=f"line {line}: not UTF-8 text"):
        read_text(tmp_path / "a.txt")


def test_limits_hold_for_files_and_pipes(tmp_path):
    (tmp_path / "a.txt").write_text("abc\nabcdef\n")
    with pytest.raises(ValueError, match="line 2: longer than 4"):
        list(read_lines(tmp_path / "a.txt", 4))
    reader, writer = os.pipe()
    with open(reader), open(writer, "w") as pipe:
        print("abc\nabcdef", file=pipe, flush=True)
        for path in (tmp_path / "a.txt", Path(f"/dev/fd/{reader}")):
            with pytest.raises(ValueError, match="larger than the limit"):
                read_text(path, max_bytes=8)
