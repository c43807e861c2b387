"""The YAML for statistics and interventions: our own keys, and Transformer Engine's sections."""

import dataclasses

import pytest
from support.models import FP8, LLAMA, Trainer, assert_same_training, make_model, start_megatron
from support.statistics import logged

import megatron_plugin
from megatron_plugin import Options
from megatron_plugin.config import options

TE_STATISTICS = """
watch_the_mlp:
  enabled: True
  layers:
    layer_name_regex_pattern: .*1.mlp.*fc2
  transformer_engine:
    LogTensorStats:
      enabled: True
      stats: [cur_amax]
      tensors_struct:
        - tensor: output
          freq: 2
          end_step: -1
        - tensor: weight
          stats:
            - max_blockwise_dynamic_range: {block_size: 16, dims: 2}
          start_end_list: [[1, 1], [3, 9]]
    LogFp8TensorStats:
      enabled: True
      tensors: [gradient]
      stats: [fp8_delayed_scaling_overflows%, fp8_block_scaling_mse_columnwise]
      start_step: 2
      end_step: 1_000
      freq: 2
unused:
  enabled: False
  layers: {layer_types: [nothing]}
"""
TE_INTERVENTIONS = """
first:
  enabled: True
  layers: {layer_types: [fc1], layer_numbers: [0]}
  transformer_engine:
    DisableQuantizationLayer: {enabled: True}
second:
  enabled: True
  layers: {exact_layer_names: [model.module.decoder.layers.2.mlp.linear_fc1]}
  transformer_engine:
    DisableQuantizationGEMM: {enabled: True, gemms: [dgrad]}
    PerTensorScaling: {enabled: True, gemms: [fprop], tensors: [activation, gradient]}
    DisableQuantizationLayer: {enabled: False}
third:
  enabled: True
  layers: {layer_types: [proj], layer_numbers: [0-1]}
  transformer_engine:
    FakeQuant:
      enabled: True
      quant_format: FP8E5M2
      gemms_struct:
        - gemm: fprop
          tensors: [activation, weight]
        - gemm: dgrad
          tensors_struct: [{tensor: gradient, quant_format: FP8E4M3}]
    DisableQuantizationGEMM: {gemms: [fprop]}
"""


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "debug.yaml").write_bytes(text.encode())
        return options.read(tmp_path / "debug.yaml")

    return read


def test_tes_statistics_keep_their_names_and_count_steps_from_zero(megatron, read, tmp_path):
    megatron_plugin.enable(dataclasses.replace(read(TE_STATISTICS), statistics_folder=tmp_path))
    Trainer(make_model(**FP8["delayed"])).train(4)
    amax = ("output", "cur_amax")
    blocks = ("weight", "max_blockwise_dynamic_range_block_size_16_dims_2_max_over_orientations")
    fp8 = [
        ("gradient", f"fp8_{end}")
        for end in ("delayed_scaling_overflows%", "block_scaling_mse_columnwise")
    ]
    for step, expected in enumerate([[amax], [blocks], [amax, *fp8], [blocks]], 1):
        layer = "decoder.layers.1.mlp.linear_fc2"
        assert logged(tmp_path, step).keys() == {(layer, *pair) for pair in expected}


def test_tes_interventions_equal_ours(megatron, read):
    fields = dict(LLAMA, **FP8["delayed"])
    megatron_plugin.enable(read(TE_INTERVENTIONS))
    theirs = make_model(**fields)
    start_megatron(
        interventions=[
            dict(layers="*.0.mlp.linear_fc1", recipe=False),
            dict(layers="*.1.mlp.linear_fc1", recipe="off", gemms="dgrad"),
            dict(layers="*.1.mlp.linear_fc1", recipe="tensorwise", gemms="fprop"),
            dict(types="proj", fake_quantize="e5m2", gemms="fprop"),
            dict(types="proj", fake_quantize="e4m3", gemms="dgrad", tensors="gradient"),
        ]
    )
    assert_same_training(Trainer(theirs), Trainer(make_model(**fields)))


def test_files_as_people_save_them(read):
    text = "\ufeff# größe\r\nStatistics:\r\n- Stats: MSE\r\n  Steps: [3, 10 - 20]\r\ndumps:\r\n"
    [rule] = read(text).statistics
    assert [statistic.name for statistic in rule.statistics] == ["mse"]
    assert [step for step in range(1, 30) if rule.steps.include(step)] == [3, *range(10, 21)]


def test_a_te_section_may_have_an_options_name_or_no_features(read):
    assert read(TE_STATISTICS.replace("watch_the_mlp", "statistics")) == read(TE_STATISTICS)
    assert (
        read("s:\n  enabled: 1\n  layers: {layer_types: fc1}\n  transformer_engine:") == Options()
    )


def test_all_types_and_grouped_digits(read):
    [rule] = read("statistics: [{types: ALL, steps: 1_000-1_002}]").statistics
    assert rule.layers.include("output_layer")
    assert rule.steps.ranges == ((1000, 1002),)


def section(feature, layers="{layer_types: [fc1]}"):
    return f"s: {{enabled: true, layers: {layers}, transformer_engine: {{{feature}}}}}"


MISTAKES = {
    "statistics:\n- stats:\n  - mse\n  - underflow": r"line 4: .* did you mean 'underflows%'",
    "statistics: [{tensors: activations}]": "did you mean 'activation'",
    "statistics: [{layer: x}]": "did you mean 'layers'",
    "statistics: [{tensors: output}]": "only activation, weight, gradient are cast",
    "statistics: [{stats: []}]": "it is empty",
    "statistics: [{stats: mxfp8_mse}]": "no such recipe",
    "statistics: [{every: 0}]": "1 or more",
    "statistics: [{steps: [9-3]}]": "lower number first",
    "statistics: [{steps: [-3]}]": "ranges such as",
    "statistics: [{stats: [{max_blockwise_dynamic_range: {dims: 3}}]}]": "dims is '3'",
    "statistics: [{every: 10, steps: [5, 11-19]}]": "takes no step",
    "dumps: [{steps: 0}]": "the first one is number 1",
    "statistics: [{stats: [{}]}]": "name a statistic",
    "statistic: {layers: x, every: 2}": "did you mean 'statistics'",
    "interventions:\n- gemms:\n  recipe: off": "gemms is ''; it is empty",
    "statistics: yes": "statistics is 'yes'; write a list of rules",
    "statistics: [yes]": "write 'key: value' lines",
    "statistics:\n- layers: *.fc1": "Put quotes around",
    "statistics: [{steps: [10,000]}]": "steps is '000'; write whole numbers such as 10000",
    "statistics: [{types: ''}]": "give it one value",
    "statistics: {enabled: false}": "no key 'enabled'",
    "dumps: [{types: fc1}]": "give `steps` or `every`",
    "interventions: [{types: fc1}]": "either `recipe` or",
    "interventions:\n- layers:\n  recipe: off": "it is empty",
    "interventions: [{recipe: delayed}]": "cannot be given a history",
    "interventions: [{recipe: off, gemms: fprop, tensors: gradient}]": "fprop has no gradient",
    "interventions: [{fake_quantize: e4m3, tensors: wgrad}]": "wgrad tensor cannot",
    section("LogTensorStat: {}"): "did you mean 'LogTensorStats'",
    section("LogTensorStats: {stats: [max]}"): "needs `tensors`",
    section("FakeQuant: {gemms: [fprop], tensors: [weight]}"): "needs `quant_format`",
    section("DisableQuantizationGEMM: {gemms: [fprop], freq: 2}"): "no key 'freq'",
    section("", "{layer_name_regex_pattern: '('}"): "no regular expression",
    section("DisableQuantizationLayer: {enabled: }"): "true or false",
    section("LogTensorStats: {tensors: weight, start_end_list: [3, 9]}"): "first and last step",
    section("", "{}"): "needs one of",
    "s: {transformer_engine: {}}": "needs `enabled`",
}


@pytest.mark.parametrize("text", MISTAKES, ids=MISTAKES.values())
def test_mistakes_are_named_with_their_place(read, text):
    with pytest.raises(ValueError, match=MISTAKES[text]) as caught:
        read(text)
    assert "debug.yaml" in str(caught.value)


def test_rules_in_python_take_the_same_checks():
    with pytest.raises(ValueError, match=r"statistics\[1\]: .* did you mean 'l2_norm'"):
        Options(statistics=[{}, {"stats": ["l2norm"]}])
    with pytest.raises(ValueError, match="a list of rules"):
        Options(dumps={"every": 2})


def test_overlapping_runs_of_layers_take_their_union(tmp_path):
    runs = ["20-30", "3-9", "5-6", "8-12", 7, 40, *["50-9999"] * 2000]
    (path := tmp_path / "debug.yaml").write_text(
        f"section:\n  enabled: yes\n  layers: {{layer_numbers: {runs}}}\n"
        "  transformer_engine: {DisableQuantizationLayer: {enabled: yes}}"
    )
    [rule] = options.read(path).interventions
    taken = [n for n in range(60) if rule.layers.include(f"decoder.layers.{n}.mlp.linear_fc1")]
    assert taken == [*range(3, 13), *range(20, 31), 40, *range(50, 60)]
    assert sum(len(pattern.expression) for pattern in rule.layers.conditions[0]) < 100_000
