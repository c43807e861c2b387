"""The arguments and tables of benchmarks/compare.py."""

import pytest
from support.benchmarks import FOLDER, load
from support.jobs import ROOT


def test_the_manual_has_the_tables_of_the_stored_rows(capsys):
    load("compare").main([str(FOLDER / "results" / "h200-recipes.jsonl")])
    speed, memory = capsys.readouterr().out.split("\n\n")
    assert len(speed.splitlines()) == 2 + sum(map(len, load("compare").CASES.values()))
    manual = (ROOT / "docs" / "performance.md").read_text()
    assert speed in manual and memory in manual


def test_an_unknown_workload_is_refused_before_the_file_is_made(tmp_path):
    with pytest.raises(SystemExit, match="llama1b or llama8b-layers"):
        load("compare").main([str(tmp_path / "rows.jsonl"), "llama70b"])
    assert not any(tmp_path.iterdir())
