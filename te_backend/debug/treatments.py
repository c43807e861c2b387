"""How each operand of each GEMM is cast, once the interventions have had their say."""

from collections.abc import Iterable

from te_backend.debug.rules import OPERANDS, Intervention
from te_backend.fp8 import recipes
from te_backend.fp8.recipes import Recipe
from te_backend.ops.operand import Scaling
from te_backend.ops.quantized import E4M3, E5M2

OFF = "off"
FAKES = {"e4m3": E4M3, "e5m2": E5M2}
FAMILIES = ({OFF, *FAKES}, {"delayed", "tensorwise"}, {"blockwise"})  # that can share a GEMM
SCALINGS = {
    "activation": recipes.input_scaling,
    "weight": recipes.weight_scaling,
    "gradient": recipes.gradient_scaling,
}

Treatments = dict[tuple[str, str], str]  # by GEMM and tensor


def treatments_of(name: str, recipe: Recipe | None, rules: Iterable[Intervention]) -> Treatments:
    """Of the layer with this name. A later rule wins."""
    own = next((word for word, kind in recipes.RECIPES.items() if isinstance(recipe, kind)), OFF)
    found = {(gemm, tensor): own for gemm, pair in OPERANDS.items() for tensor in pair}
    if recipe and not recipe.fp8_wgrad:
        found |= {("wgrad", tensor): OFF for tensor in OPERANDS["wgrad"]}
    own_rules = [rule for rule in rules if rule.layers.include(name)]
    for rule in own_rules:
        for gemm, _ in rule.targets if rule.treatment in FAKES else ():
            found |= {(gemm, t): OFF for t in OPERANDS[gemm] if found[gemm, t] not in FAKES}
        found |= dict.fromkeys(rule.targets, rule.treatment)
    for gemm, (left, right) in OPERANDS.items():
        if not any({found[gemm, left], found[gemm, right]} <= family for family in FAMILIES):
            last = [rule for rule in own_rules if gemm in dict(rule.targets)][-1]
            raise ValueError(
                f"{last.layers.where}: in {name}, {gemm} cannot multiply its {left} "
                f"({found[gemm, left]}) by its {right} ({found[gemm, right]}); change both"
            )
    return found


def scaling_for(treatment: str, tensor: str, own: Recipe | None) -> Scaling | None:
    """Without any history. Another recipe keeps the layer's own FP8 format."""
    if treatment == OFF:
        return None
    if treatment in FAKES:
        return Scaling(FAKES[treatment])
    kind = recipes.RECIPES[treatment]
    return SCALINGS[tensor](kind(format=own.format) if own else kind())
