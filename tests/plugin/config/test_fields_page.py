"""docs/fields.md against Megatron's config, and against what is really refused."""

import collections
import dataclasses
import re
from pathlib import Path

import pytest
from support.jobs import ROOT
from support.releases import OLD_FIELDS

pytestmark = pytest.mark.usefixtures("megatron")
FAMILIES = re.compile(
    r"^(fp[48]|tp_comm|cuda_graph|attention_|window_|softmax_|cp_|flash_|qk_|fused_|use_te_|use_fused)"
    r"|^[^_].*offload|^offload|_fusion|kitchen|grouped"
)
MOSTLY_HONOURED = {
    "cuda_graph_impl",
    "dsa_indexer_weights_proj_output_dtype",
    "experimental_attention_variant",
    "gdn_kernel_backend",
}


def table():
    text = (ROOT / "docs" / "fields.md").read_text()
    rows = re.findall(r"^\| (`.*?) \| (honoured|no effect|refused) \| \S", text, re.MULTILINE)
    return [(name, status) for names, status in rows for name in re.findall(r"`(\w+)`", names)]


def config_fields():
    from megatron.core.transformer import MLATransformerConfig

    return {field.name for field in dataclasses.fields(MLATransformerConfig)}


def test_the_table_has_every_field_of_tes_families_once():
    import megatron.core

    core = Path(megatron.core.__file__).parent
    sources = [*core.glob("extensions/transformer_engine*.py"), *core.glob("fp[48]_utils.py")]
    read = {n for path in sources for n in re.findall(r'config(?:\.|,\s*")(\w+)', path.read_text())}
    wanted = {name for name in config_fields() if name in read or FAMILIES.search(name)}
    listed = collections.Counter(name for name, _ in table())
    assert len(read & wanted) > 50
    assert not wanted - set(listed)
    assert set(listed) - config_fields() == OLD_FIELDS
    assert max(listed.values()) == 1


def test_the_table_refuses_what_the_code_refuses():
    from megatron_plugin.config.validation import NEUTRAL_VALUES

    refused = {name for name, status in table() if status == "refused" and "offload" not in name}
    assert refused == set(NEUTRAL_VALUES) - MOSTLY_HONOURED
