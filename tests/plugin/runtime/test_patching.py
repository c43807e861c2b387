"""A target that has moved or changed costs only its own feature, which is then refused by name."""

import sys
from types import ModuleType

import pytest
from support.models import LLAMA, batch, make_model, token_losses

pytestmark = pytest.mark.usefixtures("megatron")


@pytest.fixture
def patching(monkeypatch):
    from megatron_plugin.runtime import import_hook, patching

    monkeypatch.setattr(import_hook, "_listeners", [*import_hook._listeners])
    monkeypatch.setattr(patching, "FEATURES", dict(patching.FEATURES))
    return patching


MOVED = pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("core.moved.away:name", "its module is missing"),
        ("core.utils:gone", "it is missing"),
        ("core.utils:Gone.method", "it is missing"),
        ("core.utils:divide", "it takes `numerator` where `dividend` was expected"),
    ],
)


def feature_on(patching, target, **settings):
    patch = patching.Patch(target, patching.wrap(lambda original, dividend, divisor: 0), "a test")
    return patching.Feature("the planted feature", [patch], **settings)


@MOVED
def test_a_feature_is_refused_only_when_it_is_configured(patching, target, cause):
    patching.install([feature_on(patching, target, is_configured=lambda c: c.qk_layernorm)])
    assert token_losses(make_model(**LLAMA), batch(0)).isfinite().all()
    message = f"the planted feature on megatron-core .*: megatron.{target} .*{cause}; do without"
    with pytest.raises(ValueError, match=message):
        make_model(**LLAMA, qk_layernorm=True)


@MOVED
def test_what_every_job_needs_is_never_skipped(patching, target, cause):
    with pytest.raises(ValueError, match=f"{cause}; install a release from 0.16 to"):
        patching.install([feature_on(patching, target)])


def test_what_only_adds_speed_costs_a_notice(patching, capsys):
    patching.install([feature_on(patching, "core.utils:gone", only_adds_speed=True)])
    assert "running without the planted feature" in capsys.readouterr().out
    assert make_model()


def test_a_change_in_one_model_stops_only_that_model(patching):
    import megatron.core.models.bert.bert_model  # noqa: F401

    bert = patching.Feature("BERT", [], patching.when_used, owned_modules=("core.models.bert.",))
    patching.install([feature_on(patching, "core.models.bert.bert_model:gone"), bert])
    assert make_model()
    with pytest.raises(ValueError, match="does not support BERT on megatron-core"):
        patching.require("BERT")


@pytest.mark.parametrize(
    ("ours", "reads", "reason"),
    [
        (lambda layer, x, scale=1, *, mode=0: 0, [], None),
        (lambda layer, *args, **kwargs: 0, ["mode"], None),
        (lambda layer, x, scale=1, extra=None, **kwargs: 0, [], None),
        (lambda layer, x, scale=1: 0, [], "it has the new parameter `mode`"),
        (lambda layer, scale, x, **kwargs: 0, [], "it takes `x` where `scale` was expected"),
        (lambda layer, x, scale, extra, **kwargs: 0, [], "it has no parameter `extra`"),
        (lambda *args, **kwargs: 0, ["labels"], "it has no parameter `labels`"),
    ],
)
def test_signatures_are_compared_by_name_and_place(ours, reads, reason):
    from megatron_plugin.runtime.signatures import mismatch

    assert mismatch(ours, lambda self, x, scale=1, *, mode=0: 0, 0, reads) == reason


def test_an_unknown_release_gets_a_try(monkeypatch):
    from megatron_plugin import patches
    from megatron_plugin.runtime import compat

    installed = []
    for part in (patches.installed_te, patches.te_names, patches.cpu_emulation):
        monkeypatch.setattr(part, "install", lambda: None)
    monkeypatch.setattr(patches.patching, "install", installed.extend)
    monkeypatch.setattr(compat, "IS_TESTED", False)
    monkeypatch.setattr(compat, "VERSION", "0.99.0")
    with pytest.warns(UserWarning, match=r"will try 0\.99\.0"):
        patches.install.__wrapped__()
    assert all(feature in installed for feature in patches.FEATURES)


def test_a_checkout_is_not_credited_with_an_installed_wheels_modules(tmp_path, monkeypatch):
    from megatron_plugin.runtime import compat

    (tmp_path / "core").mkdir()
    for name in ("__init__", "own"):
        (tmp_path / "core" / f"{name}.py").touch()
    both = ModuleType("megatron")
    both.__path__ = [str(tmp_path), *sys.modules["megatron"].__path__]
    monkeypatch.setattr(compat, "megatron", both)
    has_module = compat.has_module.__wrapped__
    assert has_module("core.own") and not has_module("core.utils")
