import json
import os
import shutil
import subprocess
import sys
from fnmatch import fnmatchcase
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import yaml

from megatron_plugin.cli.report import charts, command, reading
from megatron_plugin.cli.report.summary import summarize
from megatron_plugin.debug.log import FORMAT, Log

ROOT = Path(__file__).resolve().parents[3]
STORED = ROOT / "tests" / "data" / "statistics-v1"
ERROR = "relative_error%"
STORED_TEXT = """\
First non-finite value: decoder.layers.0.self_attention.linear_qkv, gradient, step 21, rank 1, \
microbatch 0.

Layers are ranked by relative_error%, in the worst step of their worst tensor. Those that stand \
out come first.

layer recipe tensor worst step relative_error% underflows% overflows%
decoder.layers.0.self_attention.linear_qkv delayed gradient 21 non-finite - -
decoder.layers.0.mlp.linear_fc2 delayed activation 20 61.00 41.50 0.25
decoder.layers.0.mlp.linear_fc1 delayed gradient 10 4.60 - -

2 layers stand out. To treat them, add this to the options file:

"""
STORED_SNIPPET = """\
interventions:
  - layers: [decoder.layers.0.self_attention.linear_qkv]
    recipe: "off"
  - layers: [decoder.layers.0.mlp.linear_fc2]
    recipe: blockwise
"""
WITHOUT_TORCH = """
import sys
sys.modules.update(torch=None, megatron=None, te_backend=None)
from megatron_plugin import cli
cli.main()
"""


def record(layer, statistics, step=1, tensor="activation"):
    return {"step": step, "layer": layer, tensor: statistics}


def non_finite(layer, step, order, rank=0):
    found = {"tensor": "gradient", "rank": rank, "microbatch": 0, "order": order}
    return {"step": step, "layer": layer, "first_non_finite": found}


def write(folder, records, **recipes):
    log = Log(folder, {line["layer"]: "delayed" for line in records} | recipes)
    log.write(records)
    return log.path


def healthy(statistic=ERROR, value=2.2):
    return [record(f"healthy{index}", {statistic: value}) for index in range(9)]


def read(folder):
    return reading.read(folder, warn=pytest.fail)


def rules(folder):
    snippet = yaml.safe_load(summarize(read(folder)).advice.snippet)
    return {layer: rule["recipe"] for rule in snippet["interventions"] for layer in rule["layers"]}


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        command.main([str(folder)])
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, text):
        self.texts.append((self.lasttag, text))


def test_a_stored_log_of_version_1_gives_a_report_without_torch(tmp_path):
    output = tmp_path / "page.html"
    arguments = [sys.executable, "-c", WITHOUT_TORCH, "report", STORED, "--output", output]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.split() == f"{STORED_TEXT}{STORED_SNIPPET}The page is {output}".split()
    assert STORED_SNIPPET in done.stdout
    assert STORED_SNIPPET in output.read_text(encoding="utf-8")
    assert list(tmp_path.iterdir()) == [output]


def test_the_later_record_of_a_step_replaces_all_of_the_earlier(tmp_path):
    write(tmp_path, [record("a", {"mse": 9, "amax": 9}, step) for step in (1, 2, 3)])
    write(tmp_path, [record("a", {"mse": 5}, 2), record("a", {"mse": 1}, 2)])
    series = read(tmp_path).series
    assert series["a", "activation", "mse"].values.tolist() == [9, 1, 9]
    assert series["a", "activation", "amax"].steps.tolist() == [1, 3]


def test_records_of_any_shape_and_order_join_by_name(tmp_path):
    lines = [
        record("a", {"mse": 4, "amax": 40}, 4),
        record("a", {"amax": 30, "mse": 3}, 3),
        record("a", {"mse": 9}, 2, "weight") | {"note": "text", "activation": {"mse": 2}},
        record("a", {"mse": 1, "amax": 10}, 1),
        record("a", {"mse": 5, "amax": 50}, 5),
        record("a", {}, 5),
    ]
    write(tmp_path, lines, idle="delayed")
    series = read(tmp_path).series
    assert {key[1:]: (one.steps.tolist(), one.values.tolist()) for key, one in series.items()} == {
        ("activation", "mse"): ([1, 2, 3, 4], [1, 2, 3, 4]),
        ("activation", "amax"): ([1, 3, 4], [10, 30, 40]),
        ("weight", "mse"): ([2], [9]),
    }


def test_a_prefix_is_judged_by_the_recipe_of_its_own_file(tmp_path):
    write(tmp_path, [record("a", {"delayed_mse": 1, "blockwise_mse": 2}, 1)])
    write(tmp_path, [record("a", {"delayed_mse": 3, "fp8_block_scaling_mse": 4}, 2)], a="blockwise")
    assert read(tmp_path).series["a", "activation", "mse"].values.tolist() == [1, 4]


@pytest.mark.parametrize(
    "line",
    [
        b'{"step":2,"layer":"a","activ',
        b"\0\0\xff\xfe\n",
        b"[1]\n",
        b"null\n",
        b'{"layer":"a","activation":{"mse":7}}\n',
        b'{"step":"2","layer":"a","activation":{"mse":7}}\n',
        b'{"step":1,"layer":"b","activation":{"mse":7}}\n',
        b'{"step":1,"layer":"a","activation":{"mse":NaN}}\n',
        b'{"step":1,"layer":"a","activation":{"mse":7},"weight":{"mse":7,"amax":null}}\n',
        b'{"step":1,"layer":"a","activation":[7]}\n',
        b'{"step":1,"layer":"a","activation":{"mse":-Infinity}}\n',
        b'{"step":1,"layer":"a","activation":{"mse":1e999}}\n',
        b'{"step":1.5,"layer":"a","activation":{"mse":7}}\n',
        pytest.param(b"[" * 100_000, id="deep"),
        b'{"step":1,"layer":"a","first_non_finite":{"rank":0}}\n',
    ],
)
def test_a_damaged_line_is_counted_and_leaves_no_trace(tmp_path, line):
    path = write(tmp_path, [record("a", {"mse": 1})])
    path.write_bytes(path.read_bytes() + line)
    warnings = []
    run = reading.read(tmp_path, warnings.append)
    assert warnings == [f"skipped 1 damaged line of {path.name}, from line 3"]
    assert [series.values.tolist() for series in run.series.values()] == [[1]]
    assert run.non_finite is None


def test_a_log_cut_off_among_other_files_gives_a_page(tmp_path, capsys):
    folder = shutil.copytree(STORED, tmp_path / "log")
    last = max(folder.iterdir())
    last.write_bytes(last.read_bytes()[:-20])
    (folder / "dumps").mkdir()
    (folder / "report.html").write_text("an earlier page")
    (folder / "corpus.jsonl").write_text('{"text": "hello"}\n')
    page = Page(folder)
    foreign, damaged = capsys.readouterr().err.splitlines()
    assert foreign.startswith("warning: skipped") and "corpus.jsonl" in foreign
    assert damaged.startswith("warning: skipped 1 damaged line")
    assert ("p", damaged.replace("warning", "Warning", 1)) in page.texts


@pytest.mark.parametrize(
    ("header", "arguments", "message"),
    [
        (None, "missing", "cannot read missing: No such file"),
        (None, ".", "has no .jsonl files"),
        ({"version": 1, "layers": {"a": "delayed"}}, ".", "holds no statistics"),
        ({"version": 2}, ".", "has format version 2.*upgrade"),
        ({}, "log.jsonl", "Not a directory"),
        ({}, ". --output log.jsonl", "cannot replace log.jsonl"),
        (None, ". --output .", "cannot replace"),
        (None, "", "required: DIR"),
    ],
)
def test_errors_take_one_line(tmp_path, monkeypatch, header, arguments, message):
    monkeypatch.chdir(tmp_path)
    if header is not None:
        Path("log.jsonl").write_text(json.dumps({"format": FORMAT} | header))
    with pytest.raises(SystemExit, match=rf"^error: [^\n]*{message}[^\n]*$"):
        command.main(arguments.split())
    assert not Path("report.html").exists()


def test_the_ranking_is_printed_though_the_page_cannot_be_written(tmp_path, capsys):
    with pytest.raises(SystemExit, match="cannot write"):
        command.main([str(STORED), "--output", str(tmp_path / "missing" / "page.html")])
    assert STORED_SNIPPET in capsys.readouterr().out


@pytest.mark.parametrize("first", range(5))
def test_the_first_measure_that_the_log_has_ranks(tmp_path, first):
    names = [ERROR, "overflows%", "mse", "dynamic_range", "cur_amax"][first:]
    values = {worst: {name: 50 if name == worst else 1 for name in names} for worst in names}
    write(tmp_path, [record(layer, values[layer]) for layer in reversed(names)])
    summary = summarize(read(tmp_path))
    assert summary.ranking[0].layer == names[0]
    assert names[0].removeprefix("cur_") in summary.basis


def test_underflows_and_overflows_add_up(tmp_path):
    both = record("both", {"underflows%": 3, "overflows%": 3})
    write(tmp_path, [record("one", {"underflows%": 5}), both])
    assert summarize(read(tmp_path)).ranking[0] == ("both", "activation", 1, 6)


def test_a_job_that_ran_the_step_again_clears_its_non_finite_value(tmp_path):
    write(tmp_path, [record("a", {ERROR: 90}, step=5), non_finite("a", step=5, order=1)])
    write(tmp_path, [non_finite("a", step=5, order=0, rank=1)])
    write(tmp_path, [record("a", {ERROR: 2}, step=4)])
    assert read(tmp_path).non_finite.rank == 1
    write(tmp_path, [record("a", {ERROR: 2}, step=5)])
    assert read(tmp_path).non_finite is None


def test_the_earliest_non_finite_value_of_any_rank_comes_first(tmp_path):
    write(tmp_path, [record("a", {ERROR: 90}), non_finite("a", step=8, order=1)])
    write(tmp_path, [non_finite("c", step=7, order=5, rank=2)])
    write(tmp_path, [non_finite("b", step=7, order=9, rank=1)])
    summary = summarize(read(tmp_path))
    assert summary.alarm.startswith("First non-finite value: c, gradient, step 7, rank 2")
    assert [peak.layer for peak in summary.ranking] == ["c", "a"]


@pytest.mark.parametrize(
    ("recipe", "what_if", "expected"),
    [
        ("delayed", {f"blockwise_{ERROR}": 20}, "blockwise"),
        ("tensorwise", {f"fp8_block_scaling_{ERROR}": 3}, "blockwise"),
        ("delayed", {f"blockwise_{ERROR}": 21}, "off"),
        ("delayed", {f"blockwise_{ERROR}": 3, f"blockwise_{ERROR}_columnwise": 30}, "off"),
        ("delayed", {f"tensorwise_{ERROR}": 3}, "off"),
        ("blockwise", {f"blockwise_{ERROR}": 3}, "off"),
    ],
)
def test_blockwise_is_offered_where_it_halves_the_error(tmp_path, recipe, what_if, expected):
    write(tmp_path, [*healthy(), record("bad", {ERROR: 40} | what_if)], bad=recipe)
    assert rules(tmp_path) == {"bad": expected}


def test_a_what_if_figure_that_missed_the_spike_proves_nothing(tmp_path):
    calm = record("bad", {ERROR: 2.2, f"blockwise_{ERROR}": 2.1})
    write(tmp_path, [*healthy(), calm, record("bad", {ERROR: 40}, step=2)])
    assert rules(tmp_path) == {"bad": "off"}


def test_five_layers_are_treated_and_none_that_is_off(tmp_path):
    bad = [record(f"bad{index}", {ERROR: 90 - index}) for index in range(7)]
    write(tmp_path, healthy() + bad, bad0="off")
    assert list(rules(tmp_path)) == ["bad1", "bad2", "bad3", "bad4", "bad5"]


def test_a_layer_is_compared_with_the_same_tensor_of_others(tmp_path):
    gradients = [line | {"gradient": {ERROR: 4.5}} for line in healthy()]
    write(tmp_path, [*gradients, record("bad", {ERROR: 4}) | {"gradient": {ERROR: 4.4}}])
    assert summarize(read(tmp_path)).ranking[0] == ("bad", "activation", 1, 4)
    assert rules(tmp_path) == {"bad": "off"}


def test_the_worst_is_offered_where_none_stands_out(tmp_path):
    write(tmp_path, [*healthy("underflows%", 0), record("worst", {"underflows%": 0.01})])
    assert summarize(read(tmp_path)).advice.verdict.startswith("No layer in FP8 stands out")
    assert rules(tmp_path) == {"worst": "off"}


def test_a_layer_that_a_resumed_job_cured_is_not_treated_again(tmp_path):
    write(tmp_path, [*healthy(), record("cured", {ERROR: 90}), record("bad", {ERROR: 40})])
    write(tmp_path, [record("cured", {ERROR: 2.2}, step=2)], cured="blockwise")
    assert rules(tmp_path) == {"bad": "off"}


def test_a_spike_of_one_step_survives_binning(tmp_path):
    write(tmp_path, [record("a", {ERROR: 80 if step == 777 else 2}, step) for step in range(1001)])
    series = read(tmp_path).series["a", "activation", ERROR]
    cells = charts._binned(series, charts._column_starts([series]), np.fmax)
    assert len(cells) <= charts.COLUMNS
    assert sorted(cells)[-2:] == [2, 80]


@pytest.mark.filterwarnings("error")
def test_names_stay_text_and_the_page_needs_nothing_else(tmp_path):
    names = ["<script>alert(1)</script>", r"$\frac$ & &amp;", "層.é", "_experts[0]*: #'"]
    statistics = {ERROR: 50, "underflows%": 9, "scale_inv_max": 1}
    write(tmp_path, healthy() + [record(name, statistics) for name in names])
    page = Page(tmp_path)
    for name, pattern in zip(names, rules(tmp_path), strict=True):
        assert page.texts.count(("td", name)) == 1
        assert page.texts.count(("text", name)) == page.tags.count("svg") == 3
        assert [other for other in (*names, name + "x") if fnmatchcase(other, pattern)] == [name]
    assert "script" not in page.tags
    assert all(link.startswith(("#", "data:")) for link in page.links)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("line", "recipe", "figures"),
    [
        (record("a", {"mean": 1}), "delayed", 0),
        (non_finite("a", step=1, order=0), "delayed", 0),
        (record("a", {"amax": 3e38}, tensor="wgrad"), "off", 1),
        (record("a", {"mse": 0, "scale_inv_min": 0}), "delayed", 2),
    ],
)
def test_a_sparse_log_gives_a_page(tmp_path, line, recipe, figures):
    write(tmp_path, [line], a=recipe)
    assert Page(tmp_path).tags.count("svg") == figures


def test_the_page_is_written_though_nobody_reads_the_text(tmp_path):
    read_end, write_end = os.pipe()
    os.close(read_end)
    page = tmp_path / "page.html"
    program = [sys.executable, "-m", "megatron_plugin", "report", STORED, "--output", page]
    job = subprocess.run(program, stdout=write_end, stderr=subprocess.PIPE, text=True, cwd=ROOT)
    os.close(write_end)
    assert (job.returncode, "BrokenPipe" in job.stderr, page.exists()) == (0, False, True)
