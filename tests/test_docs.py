"""The manual's examples run, what it quotes is real, and its links lead somewhere.

Every fenced block is checked by its language. A shell block runs, unless its first line tells the
reader what it needs. Those that need only downloads run in test_downloads.py.
"""

import importlib.util
import inspect
import json
import re
import subprocess
from pathlib import Path

import pytest
from support.benchmarks import load
from support.jobs import ROOT, losses
from support.manual import BLOCKS, DOCS, FENCED, PAGES, README, blocks_of, pattern_of
from support.shell import shell

import te_backend
from megatron_plugin.cli.report import reading
from megatron_plugin.config import options, overlap_settings
from te_backend.ops import cuda_releases

SMALLER = "--train-iters 10 --micro-batch-size 1 --seq-length 16"
SOURCES = ["te_backend/**/*.py", "megatron_plugin/**/*.py", "csrc/**/*.cpp"]
REPOSITORY_PATH = re.compile(
    r"(?<![\w./-])(?:benchmarks|examples|te_backend_jax|tests|tools)/[\w./-]*[\w/](?![\w{])"
)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def each_block(language, that=lambda block: True):
    chosen = [block for block in BLOCKS if block.language == language and that(block)]
    return pytest.mark.parametrize("block", chosen, ids=lambda b: f"{b.page.name}:{b.line}")


def prose_of(page):
    return FENCED.sub("", page.read_text())


@each_page
def test_every_block_is_of_a_kind_that_is_checked(page):
    assert not re.search("```|~~~", prose_of(page)), "a fence is not closed, or has options"
    kinds = {"sh", "python", "yaml", "json", "mermaid"}
    if page.name == "jax.md":
        kinds.add("py")  # te_backend_jax/tests/test_scripts.py runs these, where JAX is installed.
    assert {block.language for block in blocks_of(page)} <= kinds


@each_block("python")
def test_a_python_example_runs(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(block.code, names)
    assert "te_backend" in names


@each_block("yaml")
def test_a_yaml_example_is_read(block, tmp_path):
    (path := tmp_path / "example.yaml").write_text(block.code)
    if "_fprop" in block.code:
        assert overlap_settings._read(path)
    else:
        assert options.read(path) != options.Options()


@each_block("json")
def test_a_json_example_is_a_log_that_the_report_reads(block, tmp_path):
    (tmp_path / "statistics-example.jsonl").write_text(block.code)
    run = reading.read(tmp_path, warn=pytest.fail)
    assert run.series and run.non_finite


@each_block("mermaid")
def test_the_diagram_has_every_folder(block):
    packages = [*ROOT.glob("megatron_plugin/*/__init__.py"), *ROOT.glob("te_backend/*/__init__.py")]
    assert {path.parent.name for path in packages} <= set(re.findall(r"\w+", block.code))


@each_block("sh", lambda block: block.runs_here)
def test_a_shell_example_runs_and_prints_what_is_shown(block, tmp_path):
    is_refused = block.output.startswith("error:")
    trains = "pretrain" in block.code and not is_refused
    (tmp_path / "examples").mkdir()
    for flags in (ROOT / "examples").glob("*.flags"):  # test_examples.py trains them whole.
        (tmp_path / "examples" / flags.name).write_text(f"{flags.read_text()} {SMALLER * trains}")
    if "options.yaml" in block.code:
        rules = next(other for other in blocks_of(block.page) if other.language == "yaml")
        (tmp_path / "options.yaml").write_text(rules.code)
    on_the_cpu = {"CUDA_VISIBLE_DEVICES": ""} if block.output else {}
    log, shown = shell(block.code, tmp_path, check=not is_refused, **on_the_cpu), block.output

    assert len(losses(log)) >= 10 if trains else shown, "show the output, so that it is checked"
    assert ("te-backend report" in block.code) == any(tmp_path.glob("**/report.html"))
    if trains:  # The shorter run has other steps and losses.
        log, shown = (re.sub(r"(?<!\w) *\d[\d.E+]*", " 0", text) for text in (log, shown))
    for line in shown.splitlines():
        assert re.search(pattern_of(line), log), line


@each_block("sh", lambda block: not block.runs_here)
def test_a_shell_example_that_cannot_run_here_is_well_formed(block):
    script = re.sub(r"<[a-z ]+>", "PLACEHOLDER", block.code)
    parsed = subprocess.run(["bash", "-n"], input=script, text=True, capture_output=True)
    assert (parsed.returncode, parsed.stderr) == (0, "")
    for line in script.replace("\\\n", "").splitlines():
        if program := re.search(r"python (benchmarks/\w+\.py|te_backend_jax/\w+\.py)(.*)", line):
            source = (ROOT / program[1]).read_text()
            if "Megatron flags" not in source and "Megatron's flags" not in source:
                flags = re.findall(r"--[\w-]+", program[2])
                assert [flag for flag in flags if flag not in source] == []


@each_page
def test_the_files_and_make_targets_that_are_named_exist(page):
    text = page.read_text()
    assert [path for path in REPOSITORY_PATH.findall(text) if not (ROOT / path).exists()] == []
    rules = re.findall(r"^([\w%-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    targets = re.compile("|".join(rule.replace("%", ".+") for rule in rules))
    code = "\n".join(block.code for block in blocks_of(page) if block.language == "sh")
    named = re.findall(r"`make ([a-z][\w-]*)", text) + re.findall(r"(?m)^make ([a-z][\w-]*)", code)
    assert [target for target in named if not targets.fullmatch(target)] == []


def text_of_messages(paths):
    """The source, with strings that go on over several lines joined."""
    source = "".join(path.read_text() for path in paths)
    return re.sub(r"""["'][ \\]*\n\s*f?["']""", "", source)


def test_the_messages_that_are_looked_up_are_those_that_the_code_prints():
    ours, megatrons = (DOCS / "troubleshooting.md").read_text().split("## Megatron's own errors")
    ours += (DOCS / "install.md").read_text().split("## Slow first steps")[1].split("\n## ")[0]
    megatron = Path(importlib.util.find_spec("megatron.core").origin).parents[1]
    sources = {
        ours: [path for pattern in SOURCES for path in ROOT.glob(pattern)],
        megatrons: [megatron / "core/transformer/utils.py", megatron / "training/arguments.py"],
    }
    for page, paths in sources.items():
        source, cells = text_of_messages(paths), re.findall(r"(?m)^\| (`.*?) \|", page)
        quotes = re.findall("`(.*?)`", "".join(cells))
        parts = [part.strip() for quote in quotes for part in quote.split("…")]
        assert parts and [part for part in parts if part not in source] == []


def test_the_refusal_of_an_old_driver_is_quoted_whole():
    refusal = cuda_releases.why_driver_is_too_old(built_with=13000, driver=12040)
    assert f"{refusal}.\n" in [block.output for block in blocks_of(DOCS / "install.md")]


@pytest.mark.parametrize("name", te_backend.__all__)
def test_the_api_reference_gives_every_keyword_with_its_default(name):
    page = (DOCS / "layers.md").read_text()
    written = re.findall(r"(\w+)=(\(.*?\)|[^`,)]+)", "".join(re.findall("`.*?`", page)))
    documented = [(keyword, eval(value, {"__builtins__": {}})) for keyword, value in written]
    assert f"`{name}" in page
    for keyword in inspect.signature(getattr(te_backend, name)).parameters.values():
        if keyword.default is not keyword.empty:
            assert (keyword.name, keyword.default) in documented


def test_the_readme_has_the_table_that_the_charts_are_drawn_from(tmp_path, capsys):
    load("plot").main([str(tmp_path)])
    assert capsys.readouterr().out in README.read_text(), "run benchmarks/plot.py, and paste it"
    drawn = {path.name for path in tmp_path.iterdir()}
    assert drawn == {path.name for path in DOCS.glob("*.png")} - {"report.png"}


def test_a_job_that_failed_on_one_side_is_not_plotted(tmp_path):
    job = {"job": "gpt-oss", "expert_ranks": 1}
    rows = [{**job, "backend": "te", "ms": 1, "peak_gib": 1}, {**job, "backend": "te_backend"}]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(SystemExit, match="no time and peak memory for gpt-oss on te_backend"):
        load("plot").read_jobs(path)


def links_of(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        yield (page.parent / name).resolve() if name else page, anchor


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in links_of(page):
        assert target.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]
            assert anchor in slugs, (target, anchor)


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {target for target, _ in links_of(README)} == {README}
