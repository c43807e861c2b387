"""What a job of release 0.1 left behind still serves. test_check.py reads its check.json."""

import json
import shutil

import pytest
from support.jobs import DATA, losses, preloaded_python
from support.releases import require_newer_checkpoint_format

from megatron_plugin.cli.report import reading

STORED = DATA / "release-0.1"
STORED_LOSSES = {4: 4.564717, 5: 4.517663, 6: 4.521756}  # of the job that went on past the save


def test_a_job_resumes_from_its_checkpoint_and_continues_its_log(tmp_path):
    require_newer_checkpoint_format()
    folder = shutil.copytree(STORED / "statistics", tmp_path / "statistics")
    options = tmp_path / "options.yaml"
    options.write_text("{statistics_folder: statistics, statistics: [{steps: 5}]}")
    flags = [*(STORED / "job.flags").read_text().split(), "--load", STORED / "checkpoint"]
    log = preloaded_python(
        "-m", "megatron_plugin", "pretrain", *flags, TE_BACKEND_CONFIG=str(options)
    )
    assert losses(log) == pytest.approx(STORED_LOSSES, rel=1e-3)
    assert "no amax history" not in log

    series = reading.read(folder, warn=pytest.fail).series
    steps = series["decoder.layers.1.mlp.linear_fc2", "gradient", "relative_error%"].steps
    assert steps.tolist() == [2, 4, 5, 6]


def test_the_report_reads_every_value_of_its_log():
    [log] = (STORED / "statistics").iterdir()
    stored = {
        (record["layer"], tensor, name, record["step"]): value
        for record in map(json.loads, log.read_text().splitlines()[1:])
        for tensor in ("activation", "weight", "gradient")
        for name, value in record[tensor].items()
    }
    found = {
        (*key, step): value
        for key, series in reading.read(log.parent, warn=pytest.fail).series.items()
        for step, value in zip(series.steps, series.values, strict=True)
    }
    assert stored and found == stored
