import re
import runpy

import pytest
from support.jobs import ROOT, python

DEMO = ROOT / "examples" / "demo.py"
demo = runpy.run_path(DEMO)


def test_it_learns_the_users_text(tmp_path):
    (tmp_path / "text.txt").write_text((ROOT / "LICENSE").read_text())
    flags = "--train-iters 20 --log-interval 5 --seq-length 64 --micro-batch-size 4"
    log = python(DEMO, tmp_path, *flags.split())
    losses = [float(loss) for loss in re.findall(r"step .* loss (\S+)", log)]
    assert losses[-1] < losses[0] - 1
    assert "linear layers compute in FP8" in log and "validation loss" in log


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_read_as_people_save_it(tmp_path, encoding):
    (tmp_path / "text").write_bytes("naïve\r\n文字\n".encode(encoding))
    assert demo["read_text"](tmp_path / "text") == "naïve\n文字\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b" \n", "is empty"),
        (b"fine\ncaf\xe9", "line 2: this is not UTF-8"),
        (b"a\0b\0", "NUL"),
        (b"short", "only 5 bytes"),
    ],
)
def test_bad_text_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        demo["write_dataset"]([demo["read_text"](tmp_path / "text")], tmp_path / "data")
