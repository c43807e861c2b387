"""benchmarks/overlap.py: what it sends, and what it makes of the times."""

import json

import pytest
from support.benchmarks import FOLDER, load, rehearse, table

from te_backend.ops.extension import why_no_extension


@pytest.mark.skipif(bool(why_no_extension()), reason="needs the compiled extension")
def test_every_site_runs_and_sends_what_the_product_does(tmp_path):
    log = rehearse(FOLDER / "overlap.py", tmp_path / "rows")
    rows = [json.loads(line) for line in (tmp_path / "rows").read_text().splitlines()]
    assert len(rows) == 3 * 16 and all(row["transfers"] > 0 for row in rows)
    sent = {(row["recipe"], row["site"]): row["bytes"] for row in rows if "fc2" in row["site"]}
    shard = 128 * 64
    assert sent["bf16", "fc2_dgrad"] == sent["per-tensor", "fc2_fprop"] == 2 * shard
    assert sent["per-tensor", "fc2_dgrad"] == shard + 4, "one layout, and its scale"
    assert sent["blockwise", "fc2_dgrad"] > 2 * shard, "both layouts, and their scales"
    assert "its times mean nothing" in log and table(log)[1][0] == "qkv_fprop"


@pytest.mark.parametrize("size", [4, 3_600_000, 1 << 30])
def test_a_copy_to_the_host_lasts_as_long_as_the_put_would(monkeypatch, size):
    own_peers, copies = load("own_peers"), []
    engine = own_peers.CopyEngine()
    monkeypatch.setattr(engine, "_copy", copies.append)
    engine.rate = 50e9
    engine.stand_in_for(size)
    assert sum(copies) / engine.rate == pytest.approx(size / own_peers.NVLINK_RATE, abs=1e-8)
    assert 0 < min(copies) <= max(copies) <= own_peers.PROBE_BYTES


def test_the_share_hidden_is_of_the_transfers_time(capsys):
    site = dict(tp=8, recipe="per-tensor", site="fc2_dgrad", schedule="ring_exchange gather")
    times = dict(whole=400, unsignalled=410, cut=420, overlapped=470, transfers=200, host=300)
    load("overlap").tabulate([{**site, **times, "bytes": 72_000_000}])
    _, shares, _, _, _, steps, _, model = table(capsys.readouterr().out)
    assert shares[2:] == ["75% / 1.05"] and steps[3:] == [*map(str, times.values())]
    assert model[2:] == ["400", "200", "600", "470", "1.28x"]


def test_a_short_gemm_is_also_judged_by_what_it_can_cover(capsys):
    site = dict(tp=8, recipe="bf16", site="proj_fprop", schedule="ring_exchange sum", bytes=1)
    times = dict(whole=100, unsignalled=120, cut=120, overlapped=309, transfers=300, host=300)
    load("overlap").tabulate([site | times])
    _, shares, _, counts, *_ = table(capsys.readouterr().out)
    assert shares[2:] == ["37% of 40% / 1.20"] and counts == ["8", "1", "0", "1", "0"]
