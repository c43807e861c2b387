"""`quant_recipe`, which `--te-precision-config-file` sets: a precision for each module."""

import pytest
import torch
from support import checkpoints
from support.models import (
    FP8,
    LLAMA,
    Trainer,
    assert_same_training,
    fused_blocks_run,
    make_config,
    make_model,
)

from te_backend import BlockwiseScaling, TensorwiseScaling

pytestmark = pytest.mark.usefixtures("megatron")
MIXED = dict(LLAMA, num_moe_experts=2, moe_layer_freq=[0, 1], moe_permute_fusion=True)
BLOCKWISE = dict(fp8_quantization_recipe="blockwise")


def by_name(recipes, **others):
    from megatron.core.quantization.quant_config import RecipeConfig

    kind = dict(transformer_engine_config_type="TEQuantizationParams", **others)
    return RecipeConfig.from_config_dict(
        dict(
            matchers={x: dict(type="glob", enabled=True, pattern=x, config=x) for x in recipes},
            configs={x: dict(kind, training_recipe=recipe) for x, recipe in recipes.items()},
        )
    )


@pytest.mark.every_release
@pytest.mark.parametrize(
    ("fields", "recipe", "expected"),
    [
        (FP8["delayed"], {}, {}),
        (FP8["tensorwise"], BLOCKWISE, FP8["blockwise"]),
        (FP8["tensorwise"], dict(BLOCKWISE, override_quantized_autocast=False), FP8["tensorwise"]),
        ({}, BLOCKWISE, {}),
        ({}, dict(BLOCKWISE, override_nonquantized_autocast=True), FP8["blockwise"]),
    ],
)
def test_a_recipe_for_every_module_trains_as_the_configs_own(fields, recipe, expected):
    ours = make_model(**MIXED, **fields, quant_recipe=by_name({"*": recipe}))
    assert_same_training(Trainer(ours), Trainer(make_model(**MIXED, **expected)), steps=2)


@pytest.mark.parametrize("plain", ["*fc1", "*fc2"])
def test_a_fused_block_takes_two_recipes_and_resumes_exactly(tmp_path, plain):
    recipes = by_name({plain: {}, "*.mlp.*": BLOCKWISE})
    fields = dict(MIXED, **FP8["delayed"], quant_recipe=recipes)
    fused, hooked = make_model(**fields), make_model(**fields)
    mlps = [hooked.decoder.layers[0].mlp, hooked.decoder.layers[1].mlp.experts]
    for mlp in mlps:
        found = [mlp.linear_fc1.core.recipe, mlp.linear_fc2.core.recipe]
        assert found[:: 1 if plain == "*fc1" else -1] == [None, BlockwiseScaling(format="e4m3")]
        mlp.linear_fc2.register_forward_pre_hook(lambda *_: None)
    with fused_blocks_run() as blocks:
        assert_same_training(Trainer(fused), Trainer(hooked), steps=2)
    assert blocks.count("mlp") == blocks.count("fused_mlp") == 4
    checkpoints.check_resume(tmp_path, fields)


def test_a_modules_recipe_outlasts_a_change_of_the_configs():
    model = make_model(**LLAMA, **FP8["blockwise"], quant_recipe=by_name({"*fc2": {}}))
    model.config.fp8_recipe = "tensorwise"
    assert torch.isfinite(Trainer(model).step()).all()
    mlp = model.decoder.layers[0].mlp
    assert isinstance(mlp.linear_fc1.core.recipe, TensorwiseScaling) and not mlp.linear_fc2.fp8


@pytest.mark.parametrize(
    ("recipe", "others", "text"),
    [
        (dict(fp8_quantization_recipe="mxfp8"), {}, "fp8_quantization_recipe='mxfp8'"),
        (dict(fp4_quantization_recipe="nvfp4"), {}, "fp4_quantization_recipe"),
        (dict(fp8_quantization_recipe="delayed"), {}, "entry '.' is not valid"),
        (BLOCKWISE, dict(evaluation_recipe={}), "an evaluation_recipe"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(recipe, others, text):
    with pytest.raises(ValueError, match=text):
        make_config(quant_recipe=by_name({"*": recipe}, **others))
