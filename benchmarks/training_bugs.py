"""Twenty public bugs, each rebuilt in a small loop. `OWNER/REPO#N` is the issue on GitHub that reported it."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from training_kit import (
    ATTEMPT,
    BATCH,
    DEVICE,
    RANK,
    SIZE,
    Net,
    batches,
    dataset,
    epochs,
    loss_of,
    optimizer_for,
    run,
    samples,
    train,
    wrapped,
)


def module_forward():
    """jingyaogong/minimind#853: the forward pass goes through `.module`."""
    model = wrapped(Net())
    optimizer = optimizer_for(model.parameters())
    for inputs, targets in batches():
        optimizer.zero_grad()
        nn.functional.mse_loss(model.module(inputs), targets).backward()
        optimizer.step()
    return model


def head_bypassed():
    """moojink/openvla-oft#160: only the action head is called past its wrapper."""
    net = Net()
    body, head = wrapped(net.body), wrapped(net.head)
    train(lambda inputs: head.module(body(inputs)), optimizer_for([*body.parameters(), *head.parameters()]), batches())
    return net


def unwrapped():
    """kohya-ss/sd-scripts#924: the model is unwrapped again before it is trained."""
    model = wrapped(Net()).module
    train(model, optimizer_for(model.parameters()), batches())
    return model


def fused_loss():
    """huggingface/trl#5282: a fused loss calls the decoder itself, and takes the head's weight."""
    net = Net()
    model = wrapped(net)

    def fused(inputs):
        return nn.functional.linear(net.norm(net.body(inputs)), net.head.weight, net.head.bias)

    train(fused, optimizer_for(model.parameters()), batches())
    return model


def late_sync_flag():
    """karpathy/build-nanogpt#30: the flag is set after the forward pass, which is what reads it."""
    model = wrapped(Net())
    optimizer = optimizer_for(model.parameters())
    for number, batch in enumerate(batches(count=48)):
        loss = loss_of(model, batch)
        model.require_backward_grad_sync = number % 2 == 1
        loss.backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
    return model


def no_sync_off_by_one():
    """modelscope/FunASR#3472: `no_sync` covers the last micro-batch, and not the first."""
    model = wrapped(Net())
    optimizer = optimizer_for(model.parameters())
    for number, batch in enumerate(batches(count=48)):
        if number % 2:
            with model.no_sync():
                loss_of(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        else:
            loss_of(model, batch).backward()
    return model


def moved_after_wrapping():
    """pytorch/pytorch#104336: moving a wrapped model loses DDP's hooks."""
    model = wrapped(Net()).double().float()
    train(model, optimizer_for(model.parameters()), batches())
    return model


def own_plateau():
    """lucidrains/DALLE-pytorch#268: each rank's scheduler sees its own loss."""
    model = wrapped(Net())
    optimizer = optimizer_for(model.parameters())
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    for batch in batches():
        optimizer.zero_grad()
        (loss := loss_of(model, batch)).backward()
        optimizer.step()
        scheduler.step(loss.item())
    return model


def replicas_own_seeds():
    """allenai/OLMo-core#319: HSDP's replicas start from different seeds."""
    mesh = init_device_mesh(DEVICE.type, (2, SIZE // 2), mesh_dim_names=("replicate", "shard"))
    model = fully_shard(Net(seed=RANK), mesh=mesh)
    train(model, optimizer_for(model.parameters()), batches())
    return model


def shard_groups_of_one():
    """verl-project/verl#7493: FSDP1 with shard groups of one never reduces the gradients."""
    mesh = init_device_mesh(DEVICE.type, (SIZE, 1), mesh_dim_names=("replicate", "shard"))
    groups, strategy = (mesh.get_group("shard"), mesh.get_group("replicate")), ShardingStrategy.HYBRID_SHARD
    model = FullyShardedDataParallel(Net(), groups, sharding_strategy=strategy, device_id=DEVICE)
    train(model, optimizer_for(model.parameters()), batches())
    return model


def clipped_apart():
    """deepspeedai/DeepSpeed#1801: BLOOM's tensor-parallel ranks clipped their common layer norms differently."""
    from training_healthy import TensorParallelByHand

    model = TensorParallelByHand()
    optimizer = optimizer_for(model.parameters())
    train(model, optimizer, batches(share=0), lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    return model


def forward_before_optimizer():
    """pytorch/pytorch#149205: after a forward pass, FSDP2 shows parameters that it then replaces."""
    model = fully_shard(Net(), mesh=init_device_mesh(DEVICE.type, (SIZE,)))
    model(next(batches())[0])
    train(model, optimizer_for(model.parameters()), batches())
    return model


def optimizer_before_fsdp():
    """huggingface/accelerate#3256: the optimizer is made before FSDP flattens the parameters."""
    net = Net()
    optimizer = optimizer_for(net.parameters())
    model = FullyShardedDataParallel(net, device_id=DEVICE)
    train(model, optimizer, batches())
    return model


def sharding_dropped():
    """stanford-crfm/mistral#194: a loader that takes the place of the framework's has no sharding."""
    model, loader = wrapped(Net(dropout=0.1)), DataLoader(dataset(), BATCH, shuffle=True)
    train(model, optimizer_for(model.parameters()), ([each.to(DEVICE) for each in batch] for batch in loader))
    return model


def whole_stream():
    """huggingface/datasets#5360: every rank reads the whole iterable dataset."""

    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*samples(24 * BATCH, 0), strict=True)

    model, loader = wrapped(Net()), DataLoader(Stream(), BATCH)
    train(model, optimizer_for(model.parameters()), ([each.to(DEVICE) for each in batch] for batch in loader))
    return model


def sampler_seeds():
    """NVlabs/LongLive#71: the sampler's seed differs by rank."""
    model, data = wrapped(Net()), dataset()
    train(model, optimizer_for(model.parameters()), epochs(data, DistributedSampler(data, seed=RANK)))
    return model


def no_set_epoch():
    """huggingface/transformers#4398: `set_epoch` is never called."""
    model, data = wrapped(Net()), dataset()
    train(model, optimizer_for(model.parameters()), epochs(data, DistributedSampler(data), sets_epoch=False))
    return model


def epoch_replayed():
    """KempnerInstitute/KempnerForge#51: the sampler's epoch is lost in each resume."""
    net, data = Net(), dataset()
    optimizer = optimizer_for(net.parameters())
    if os.path.exists("state.pt"):
        for owner, state in zip((net, optimizer), torch.load("state.pt"), strict=True):
            owner.load_state_dict(state)
    train(wrapped(net), optimizer, epochs(data, DistributedSampler(data), range(2)))
    if RANK == 0:
        torch.save([net.state_dict(), optimizer.state_dict()], "state.pt")
    dist.barrier()
    if ATTEMPT == 0:
        raise RuntimeError("a crash after the checkpoint")
    return net


def poisoned_all_reduce():
    """ecmwf/WeatherGenerator#2718: only rank 0 looks for a NaN, and another rank has it."""
    model = wrapped(Net())
    optimizer = optimizer_for(model.parameters())
    for step, (inputs, targets) in enumerate(batches(), 1):
        optimizer.zero_grad()
        loss_of(model, (inputs * float("nan") if (step, RANK) == (6, 1) else inputs, targets)).backward()
        optimizer.step()
    return model


def one_file():
    """bytedance/ibot#15: every rank writes the same checkpoint."""
    model = wrapped(Net())
    train(model, optimizer_for(model.parameters()), batches())
    torch.save(model.state_dict(), "checkpoint.pt")
    return model


if __name__ == "__main__":
    run(globals())
