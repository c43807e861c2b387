"""The tables of benchmarks/compare.py."""

from support.benchmarks import FOLDER, load
from support.jobs import ROOT


def test_the_manual_has_the_tables_of_the_stored_rows(capsys):
    load("compare").main([str(FOLDER / "results" / "h200-recipes.jsonl")])
    speed, memory = capsys.readouterr().out.split("\n\n")
    assert len(speed.splitlines()) == 2 + sum(map(len, load("compare").CASES.values()))
    manual = (ROOT / "docs" / "performance.md").read_text()
    assert speed in manual and memory in manual
