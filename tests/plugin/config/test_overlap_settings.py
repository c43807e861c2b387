import dataclasses
from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf

import megatron_plugin
from megatron_plugin import Options
from megatron_plugin.config import options, overlap_settings
from megatron_plugin.config.overlap_settings import schedules_for, select
from te_backend.parallel.tensor.schedule import Schedule, Schedules

RING, BULK, PIPELINE = Schedule("ring_exchange"), Schedule("bulk"), Schedule("pipeline")
TUNED = """\
# Bulk
qkv_dgrad: &bulk
  method: bulk
  num_sm: 4
  cga_size: 2
  set_sm_margin: 0
qkv_wgrad: {<<: *bulk, num_sm: 8, is_reduce_scatter: 1}
fc1_dgrad: null

qkv_fprop:
  method: ring_exchange
  aggregate: 1
proj_fprop: &pipeline
  method: pipeline
  num_splits: 2
  fp8_buf: true
fc2_fprop:
  num_splits: 8
  <<: [*pipeline, *bulk]
fc2_wgrad: {method: external}
"""


@pytest.fixture(autouse=True)
def nothing_selected(megatron, monkeypatch):
    monkeypatch.setattr(overlap_settings, "_selected", None)


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "Overlap.yaml").write_text(text)
        return tmp_path / "Overlap.yaml"

    return write


def config(**switches):
    """Megatron's own defaults, which need no tensor-parallel group this way."""
    from megatron.core import ModelParallelConfig

    fields = {field.name: field.default for field in dataclasses.fields(ModelParallelConfig)}
    switches = {f"tp_comm_{name}": value for name, value in ({"overlap": True} | switches).items()}
    assert set(switches) <= set(fields)
    return SimpleNamespace(**fields | switches | {"sequence_parallel": True})


@pytest.mark.parametrize(
    ("switches", "qkv", "proj"),
    [
        ({}, (RING, BULK, BULK), (RING, RING)),
        (dict(overlap=False), (), ()),
        (dict(overlap_ag=False), (None, BULK, BULK), (RING, None)),
        (dict(overlap_rs=False), (RING, BULK, BULK), (None, RING)),
        (dict(bulk_dgrad=False), (RING, None, BULK), (RING, RING)),
        (dict(bulk_wgrad=False), (RING, BULK, None), (RING, RING)),
        (dict(overlap_rs_dgrad=True), (RING, None, RING), (RING, RING)),
        (dict(overlap_rs_dgrad=True, overlap_disable_qkv=True), (None, BULK, BULK), (RING, RING)),
        (dict(overlap_disable_fc1=True), (RING, BULK, BULK), (RING, RING)),
    ],
)
def test_megatrons_switches(switches, qkv, proj, capsys):
    assert schedules_for(config(**switches), "qkv") == Schedules(*qkv)
    assert schedules_for(config(**switches), "proj") == Schedules(*proj)
    assert schedules_for(config(**switches), "kv_up_proj") == Schedules()
    assert capsys.readouterr().out == ""


def test_deprecated_switches_get_one_notice(capsys):
    for layer in ("qkv", "fc2"):
        assert schedules_for(config(split_ag=False, atomic_rs=True), layer).forward == RING
    (line,) = capsys.readouterr().out.splitlines()
    assert "tp_comm_split_ag, tp_comm_atomic_rs: deprecated" in line


def test_a_file_tuned_for_te(file, capsys):
    for _ in range(2):
        select(str(file(TUNED)))
    assert schedules_for(config(), "qkv") == (RING._replace(aggregate=True), BULK, BULK)
    assert schedules_for(config(), "fc1") == (RING, BULK, BULK)
    assert schedules_for(config(), "proj") == (Schedule("pipeline", 2), RING, None)
    assert schedules_for(config(), "fc2") == (Schedule("pipeline", 8), RING, None)
    (line,) = capsys.readouterr().out.splitlines()
    assert line.endswith("no effect here: num_sm, cga_size, set_sm_margin, fp8_buf, fc2_wgrad")


@pytest.mark.parametrize("kind", [dict, OmegaConf.create])
def test_a_mapping_as_nemo_makes_it(kind):
    pipeline = {"method": "pipeline", "num_splits": 4, "fp8_buf": (False,)}
    select(kind({"fc1_dgrad": pipeline, "fc1_wgrad": None, "fc2_fprop": {"num_splits": 2}}))
    assert schedules_for(config(overlap_rs_dgrad=True), "fc1") == (RING, None, PIPELINE)
    assert schedules_for(config(), "fc2").forward == Schedule("pipeline", 2)
    with pytest.raises(ValueError, match="tp_comm_overlap_cfg: there is no key 'splits'"):
        select(kind({"fc2_fprop": {"splits": 2}}))


def test_what_goes_unused_is_named(file, capsys):
    select(file("_ring: &r {num_splits: 8}\nqkv_fprop: *r\nfc2_fprop: {method: pipeline}"))
    assert schedules_for(config(), "qkv").forward == RING
    assert schedules_for(config(overlap_rs=False), "fc2").forward is None
    anchors, key, buffer = capsys.readouterr().out.splitlines()
    assert "line 1: _ring is no buffer" in anchors
    assert "num_splits of qkv_fprop" in key
    assert "line 3: fc2_fprop is unused" in buffer


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nqkv_frop: {}", "line 2: there is no buffer 'qkv_frop'; did you mean 'qkv_fprop'"),
        ("qkv_frop: &a {aggregate: 1}\nfc1_fprop: *a", "line 1: there is no buffer 'qkv_frop'"),
        ("defaults: &a {aggregate: 1}", "line 1: there is no buffer 'defaults'"),
        ("fc2_fprop:\n  num_split: 2", "line 2: .*did you mean 'num_splits'"),
        ("fc2_fprop:\n  method: ring", "line 2: method is 'ring'; did you mean 'ring_exchange'"),
        ("qkv_fprop: {method: pipeline}", "line 1: .*qkv_fprop takes ring_exchange$"),
        ("fc2_fprop: {method: bulk}", "line 1: .*takes ring_exchange or pipeline"),
        ("fc1_wgrad: {method: external}", "line 1: .*fc1_wgrad takes bulk"),
        ("fc2_dgrad: {is_reduce_scatter: 1}", "line 1: .*fc2_dgrad is an all-gather"),
        ("fc1_dgrad: {method: bulk, is_reduce_scatter: 1}", "line 1: .*with this is_reduce"),
        ("fc2_fprop:\n  method:", "line 2: method is ''; choose one"),
        ("fc2_fprop: &a {<<: *a}", r"line 1: \*a is inside its own anchor"),
        ("fc2_fprop: {num_splits: 0}", "line 1: .*1 or more"),
        ("fc1_fprop: {aggregate: 2}", "line 1: .*true or false"),
        ("fc1_fprop: {}\nfc1_fprop: {}", "line 2: fc1_fprop is set twice"),
        ("fc1_fprop: ring_exchange", "line 1: write 'key: value' lines"),
    ],
)
def test_a_bad_file_names_its_line(file, text, message):
    with pytest.raises(ValueError, match=f"Overlap.yaml, {message}"):
        select(file(text))


def test_a_file_and_a_switch_that_disagree_are_refused(file):
    select(file("qkv_dgrad: {method: pipeline}\nfc1_dgrad: {method: bulk}"))
    with pytest.raises(ValueError, match=r"line 1: .*turn tp_comm_overlap_rs_dgrad on"):
        schedules_for(config(), "qkv")
    with pytest.raises(ValueError, match=r"line 2: .*tp_comm_overlap_rs_dgrad makes it a reduce"):
        schedules_for(config(overlap_rs_dgrad=True), "fc1")


def test_the_flag_wins_over_the_option(file, tmp_path, monkeypatch):
    file("fc2_fprop: {method: pipeline}")
    (tmp_path / "options.yaml").write_text("tp_comm_overlap_cfg: Overlap.yaml")
    megatron_plugin.enable(options.read(tmp_path / "options.yaml"))
    assert schedules_for(config(), "fc2").forward == PIPELINE

    monkeypatch.setattr("megatron_plugin.modules.specs.gpt_block_spec", lambda *_: None)
    flag = {"fc2_fprop": {"num_splits": 3}}
    megatron_plugin.get_gpt_layer_spec(
        SimpleNamespace(transformer=config(), tp_comm_overlap_cfg=flag)
    )
    assert schedules_for(config(), "fc2").forward == Schedule("pipeline", 3)

    select(None)
    megatron_plugin.enable(Options(tp_comm_overlap_cfg="absent.yaml"))
    with pytest.raises(ValueError, match=r"tp_comm_overlap_cfg names absent\.yaml: No such file"):
        schedules_for(config(), "fc2")
