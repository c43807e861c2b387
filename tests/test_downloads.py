"""The manual's blocks that download something, each in a fresh clone of HEAD and a fresh venv.

`make test-downloads` runs them. Builds leave the kernels out, unless those are the point.
"""

import json
import os
import re
import shutil
import sys

import pytest
from support.jobs import ROOT, TINY, free_port, losses, run
from support.manual import BLOCKS, pattern_of
from support.tokenizer import save_tokenizer

UNTESTED = [block for block in BLOCKS if block.code.startswith("# Needs a download")]


def block_with(text):
    [block] = [block for block in UNTESTED if text in block.code]
    UNTESTED.remove(block)
    return block


WAYS, CUDA_12 = block_with("git+file:"), block_with("CUDA_HOME")
OLD_WHEEL, WHEEL = block_with("micromamba"), block_with("make wheel")
FRAMEWORKS, FINETUNE, SFT = block_with("[bridge]"), block_with("finetune.py"), block_with("--sft")
FLASH4, HELPER, CENSUS = block_with("[flash4]"), block_with("LIBEXT"), block_with("census.py")
JAX, PAXML = block_with("example.py"), block_with("paxml.main")
JOB = f"{TINY} --mock-data --bf16 --fp8-format hybrid"


class User:
    """Somebody with a clone, and a venv that holds only pip and what `below` has installed."""

    def __init__(self, folder, below=None, python=sys.executable):
        self.folder, self.clone = folder, folder / "te-backend"
        run(["git", "clone", "--quiet", ROOT, self.clone], os.environ, folder)
        run([python, "-m", "venv", "venv"], os.environ, folder)
        [self.site] = folder.glob("venv/lib/python*/site-packages")
        if below:
            (self.site / "below.pth").write_text(str(below.site))

    def runs(self, script, folder=None, **variables):
        environment = {
            **os.environ,
            "PATH": f"{self.folder}/venv/bin{os.pathsep}{os.environ['PATH']}",
            "TE_BACKEND_ARCHITECTURES": "none",
            "CUDA_VISIBLE_DEVICES": "",
            "PIP_COMPILE": "0",
            "PYTHONPATH": None,
            "MAKEFLAGS": None,
            **variables,
        }
        return run(["bash", "-ec", script], environment, folder or self.clone, timeout=1800)

    def trains(self, command="te-backend pretrain", **variables):
        log = self.runs(" ".join([command, *JOB.split()]), self.folder, **variables)
        return "linear layers compute in FP8" in log and losses(log)[6] < losses(log)[1]

    def kernels(self):
        """Their architectures, and the CUDA release that compiled them."""
        script = "from te_backend import _kernels as k; print(k.architectures, k.cuda_version)"
        *architectures, version = self.runs(f"python -c '{script}'", self.folder).split()
        return architectures, int(version) // 1000


@pytest.fixture(scope="module")
def new_user(request, tmp_path_factory):
    if not request.config.option.downloads:
        pytest.skip("needs --downloads")
    yield lambda **settings: User(tmp_path_factory.mktemp("user"), **settings)
    for folder in tmp_path_factory.getbasetemp().glob("user[0-9]*"):  # They take gigabytes.
        shutil.rmtree(folder)


@pytest.fixture(scope="module")
def with_torch(new_user):
    base = new_user()
    base.runs("pip install --constraint tools/tested-versions.txt torch")
    return base


@pytest.fixture
def user(new_user, with_torch):
    return new_user(below=with_torch)


@pytest.fixture(scope="module")
def distributions(new_user):
    builder = new_user()
    builder.runs(f"{WHEEL.code}\npip install uv\nuv build --sdist --out-dir .")
    return builder.clone


@pytest.fixture(scope="module")
def conda(new_user):
    """The folder with CUDA 12's toolkit, and the wheel that it has compiled."""
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba")
    builder = new_user()
    settings = dict(MAMBA_ROOT_PREFIX=f"{builder.folder}/conda", MAMBA_ALWAYS_YES="true")
    builder.runs(OLD_WHEEL.code, **settings)
    [wheel] = builder.clone.glob("dist/*.whl")
    return builder.folder / "conda/envs/cuda12", wheel


@pytest.fixture
def megatron_lm(new_user, tmp_path):
    """A copy of a checkout, in which the dataset helper has not been built."""
    if not (checkout := os.environ.get("MEGATRON_LM", "").split(os.pathsep)[0]):
        pytest.skip("needs Megatron-LM: set MEGATRON_LM to the path of a checkout")
    return shutil.copytree(checkout, tmp_path / "lm", ignore=shutil.ignore_patterns("*.so", ".git"))


def test_every_block_that_needs_only_a_download_has_a_test():
    assert UNTESTED == []


@pytest.mark.parametrize("line", WAYS.code.splitlines()[1:], ids=lambda line: line.split()[2])
def test_each_way_to_install_gives_a_backend_that_trains(user, distributions, line):
    user.runs(line.replace("/path/to/te-backend", str(user.clone)), distributions)
    assert user.trains()
    if ".whl" in line:
        assert user.kernels() == (["90a"], 13)


def test_conda_forges_compilers_make_a_wheel_for_older_systems(user, conda):
    _, wheel = conda
    user.runs(f"pip install {wheel}")
    assert "manylinux_2_27" in wheel.name and user.kernels() == (["90a"], 12)


def test_a_cuda_12_toolkit_compiles_the_kernels(user, conda):
    toolkit, _ = conda
    script = CUDA_12.code.replace("/usr/local/cuda-12.8", str(toolkit))
    user.runs(script, TE_BACKEND_ARCHITECTURES="90a")
    assert user.kernels() == (["90a"], 12)


def install_of(framework):
    [commands] = [part for part in FRAMEWORKS.code.split("\n\n") if framework in part]
    return commands


@pytest.mark.parametrize("framework", ["swift", "verl"])
def test_a_framework_passes_its_tests_without_te(user, framework):
    user.runs(f"{install_of(framework)}\npip install pytest")
    report = user.runs(f"python -m pytest --strict-skips tests/frameworks/test_{framework}.py")
    assert " passed" in report and not [*user.site.glob("transformer_engine*")]


def test_bridge_fine_tunes_the_example_without_te(user):
    log = user.runs(f"{install_of('.[bridge]')}\n{FINETUNE.code}")
    assert [x for x in FINETUNE.output.splitlines() if not re.search(pattern_of(x), log)] == []
    assert not [*user.site.glob("transformer_engine*")]


def test_the_sft_extra_trains_on_conversations(user, tmp_path):
    save_tokenizer(tmp_path)
    roles = "system", "user", "assistant"
    row = {"messages": [{"role": role, "content": "w1 w2 w3 "} for role in roles]}
    (tmp_path / "chats.jsonl").write_text(f"{json.dumps(row)}\n" * 500)
    user.runs("pip install '.[sft]'")
    flags = " ".join([*TINY.split(), "--position-embedding-type rope"])
    script = SFT.code.replace("<model flags>", flags).replace("FOLDER", str(tmp_path))
    found = losses(user.runs(script, tmp_path, HF_DATASETS_CACHE=str(tmp_path)))
    assert found[6] < found[1]


def test_the_flash4_extra_is_found(user):
    user.runs(FLASH4.code)
    script = "from te_backend.attention import flash4; print('found', flash4.is_installed())"
    assert "found True" in user.runs(f'python -c "{script}"', user.folder)


def test_a_checkout_trains_once_its_helper_is_built(user, megatron_lm):
    user.runs("pip install .")
    user.runs(HELPER.code, megatron_lm)
    launch = f"python -m torch.distributed.run --master-addr 127.0.0.1 --master-port {free_port()}"
    assert user.trains(f"{launch} {megatron_lm}/pretrain_gpt.py", TE_BACKEND="1")


def test_the_census_refuses_only_mxfp8(user, megatron_lm):
    user.runs("pip install .")
    rows = user.folder / "rows"
    user.runs(CENSUS.code.replace("MEGATRON_LM_CHECKOUT", f"{megatron_lm} --json {rows}"))
    found = [json.loads(line) for line in rows.read_text().splitlines()]
    others = "does not use TE", "is no command line of Megatron's"
    statuses = [row["status"] for row in found if row["status"] not in others]
    assert statuses.count("accepted") >= 0.98 * len(statuses) > 0
    assert [x for x in found if x["status"] == "refused" and "mxfp8" not in str(x).lower()] == []


def test_the_jax_example_learns(new_user):
    log = new_user().runs(JAX.code, TE_BACKEND_JAX_KERNELS="0")
    first, *_, last = map(float, re.findall(r"step +\d+  loss (\S+)", log))
    assert last < first / 2


def test_paxml_trains_in_fp8(new_user):
    python = run(["sh", "tools/find-python", "3.10"], {**os.environ, "PYTHON": None}, ROOT).strip()
    user = new_user(python=python)
    flags = f"--exp=pax_experiments.Llama --job_log_dir={user.folder}/job --pmap_use_tensorstore"
    script = PAXML.code.replace("--exp=... --job_log_dir=...", flags)
    log = user.runs(script, PYTHONPATH="te_backend_jax/tests")
    first, *_, last = map(float, re.findall(r"task status: step = \d+, loss= ([^,]+),", log))
    assert last < first and [*user.folder.glob("job/checkpoints/*/state/*amax*")]
