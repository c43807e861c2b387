"""Saves and resumes a trainer through Megatron's distributed checkpoints."""

import torch

from support.models import Trainer, make_model

KEY = "amax_history_v1"


def sharded(trainer, is_loading=False):
    state = {"model": trainer.model.sharded_state_dict()}
    metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
    optimizer = trainer.optimizer.sharded_state_dict(state, is_loading, metadata=metadata)
    return {**state, "optimizer": optimizer, "steps": trainer.steps}


def save(state, folder):
    from megatron.core import dist_checkpointing

    folder.mkdir(exist_ok=True)
    dist_checkpointing.save(state, str(folder))
    return folder


def load(model, folder, strict="raise_all"):
    from megatron.core import dist_checkpointing

    state = dist_checkpointing.load(model.sharded_state_dict(), str(folder), strict=strict)
    model.load_state_dict(state)
    return model


def resume(trainer, folder):
    from megatron.core import dist_checkpointing

    state = dist_checkpointing.load(sharded(trainer, True), str(folder), strict="raise_all")
    trainer.model.load_state_dict(state["model"])
    trainer.optimizer.load_state_dict(state["optimizer"])
    trainer.steps = state["steps"]
    return trainer


def trained(steps=3, **fields):
    trainer = Trainer(make_model(**fields))
    for _ in range(steps):
        trainer.step()
    return trainer.model


def copied(model, wanted=lambda key: not key.endswith("_extra_state")):
    return {key: value.cpu().clone() for key, value in model.state_dict().items() if wanted(key)}


def weights(model):
    return {name: parameter.detach().cpu().clone() for name, parameter in model.named_parameters()}


def histories(model):
    return copied(model, lambda key: key.endswith(KEY))


def assert_equal(found, expected):
    assert found.keys() == expected.keys() and found
    for key, value in expected.items():
        assert torch.equal(found[key], value), key


def finish(trainer):
    """Every bit that the steps up to the sixth give on this rank."""
    losses = {step: trainer.step() for step in range(trainer.steps, 6)}
    late = {step: loss for step, loss in losses.items() if step > 2 and loss is not None}
    return late | copied(trainer.model)


def check_resume(folder, fields, steps=3, pending=False, **ddp):
    """Neither saving nor resuming changes a bit. Returns the model that was resumed."""
    plain, saved, resumed = (Trainer(make_model(**fields), **ddp) for _ in range(3))
    for _ in range(steps):
        saved.step()
    if pending:
        saved.model.set_is_first_microbatch()
        pool = saved.model.decoder.layers[0].self_attention.linear_qkv.core.histories[0].pool
        assert pool.reduction is not None
    save(sharded(saved), folder)
    expected = finish(plain)
    assert_equal(finish(saved), expected)
    resumed.steps = 7
    resumed.step()  # leaves a state of its own, for the load to replace
    assert_equal(finish(resume(resumed, folder)), expected)
    return resumed.model
