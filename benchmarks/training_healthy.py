"""Jobs that train as they should, in many ways. The seed chooses the sizes, the optimizer, the data and the variant."""

import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_gather, all_to_all_single
from torch.utils.data import DataLoader, DistributedSampler
from training_kit import (
    BATCH,
    DEVICE,
    HAS_DROPOUT,
    ON_GPU,
    RANK,
    SEED,
    SIZE,
    STEPS,
    WIDTH,
    Net,
    batches,
    choices,
    dataset,
    loss_of,
    optimizer_for,
    own_data,
    run,
    sometimes,
    train,
    wrapped,
)


def ddp():
    """With a warm-up from 0, a scaler that overflows at first, a shared evaluation set, and a checkpoint."""
    net, data = Net(seed=RANK, dropout=0.1), dataset()
    model, optimizer = wrapped(net, gradient_as_bucket_view=sometimes()), optimizer_for(net.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 10))
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=2.0**127, backoff_factor=2.0**-40, enabled=sometimes())
    evaluation = DataLoader(data, BATCH, sampler=DistributedSampler(data) if sometimes() else None)
    for step, batch in enumerate(own_data()):
        optimizer.zero_grad()
        scaler.scale(100 * loss_of(model, batch)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # or SGD would really diverge
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        if step % 3 == 0:
            with torch.no_grad():
                sum(loss_of(net, [each.to(DEVICE) for each in held_out]) for held_out in evaluation)
            torch.save(net.state_dict(), f"checkpoint-{RANK}.pt")
    return model


def accumulation():
    model, every = wrapped(Net()), choices.choice([2, 4])
    optimizer = optimizer_for(model.parameters())
    for number, batch in enumerate(batches(count=every * STEPS), 1):
        with model.no_sync() if number % every else contextlib.nullcontext():
            loss_of(model, batch).backward()
        if number % every == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    return model


def all_reduce_by_hand():
    model = Net()
    optimizer = optimizer_for(model.parameters())
    for batch in own_data():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= SIZE
        optimizer.step()
    return model


def one_batch_for_all():
    """Each rank slices it, before the model or inside it. Or all gather their features for one loss."""
    net, variant = Net(), choices.randrange(3)
    if variant == 1:
        net.norm.register_forward_pre_hook(lambda _, inputs: inputs[0][RANK::SIZE])
    model = wrapped(net)
    optimizer = optimizer_for(model.parameters())
    for inputs, targets in batches(share=RANK if variant == 2 else 0):
        optimizer.zero_grad()
        if variant == 2:
            torch.cat(all_gather(model(inputs))).square().mean().backward()
        else:
            loss_of(model, (inputs if variant else inputs[RANK::SIZE], targets[RANK::SIZE])).backward()
        optimizer.step()
    return model


def _sharded(mesh):
    net = Net()
    fully_shard(net.body, mesh=mesh, reshard_after_forward=sometimes())
    train(fully_shard(net, mesh=mesh), optimizer_for(net.parameters()), own_data())
    return net


def fsdp2():
    return _sharded(init_device_mesh(DEVICE.type, (SIZE,)))


def hsdp():
    return _sharded(init_device_mesh(DEVICE.type, (2, SIZE // 2), mesh_dim_names=("replicate", "shard")))


class _Sum(torch.autograd.Function):
    """An all-reduce in one of the two passes."""

    @staticmethod
    def forward(context, values, in_forward):
        context.in_forward, values = in_forward, values.clone()
        if in_forward:
            dist.all_reduce(values)
        return values

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone()
        if not context.in_forward:
            dist.all_reduce(gradient)
        return gradient, None


class TensorParallelByHand(nn.Module):
    """Megatron's pair of layers, behind a layer norm that every rank has."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(SEED + RANK)
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, WIDTH), nn.Linear(WIDTH, 4)
        self.to(DEVICE)

    def forward(self, inputs):
        return _Sum.apply(self.down(self.up(_Sum.apply(self.norm(inputs), False)).tanh()), True)


def tensor_parallel():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    if sometimes():
        model, share = TensorParallelByHand(), 0
    else:
        mesh = init_device_mesh(DEVICE.type, (SIZE // 2, 2), mesh_dim_names=("data", "tensor"))
        model = parallelize_module(Net(), mesh["tensor"], {"body.0": ColwiseParallel(), "body.3": RowwiseParallel()})
        model, share = fully_shard(model, mesh=mesh["data"]), mesh["data"].get_local_rank()
    train(model, torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False), batches(share))
    return model


def pipeline():
    """The stages have the same shapes and the same seed."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

    torch.manual_seed(SEED)
    model = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.Tanh()).to(DEVICE)
    kind = Schedule1F1B if sometimes() else ScheduleGPipe
    schedule = kind(PipelineStage(model, RANK, SIZE, DEVICE), SIZE, loss_fn=nn.functional.mse_loss)
    optimizer = optimizer_for(model.parameters())
    for inputs, _ in batches(share=0):
        optimizer.zero_grad()
        schedule.step(*[inputs] * (RANK == 0), target=inputs.sin() if RANK == SIZE - 1 else None)
        optimizer.step()
    return model


def experts():
    """Each rank has one, which may begin like the others. It is outside DDP, or on its list of what to ignore."""
    net, is_ignored = Net(), sometimes()
    torch.manual_seed(SEED + RANK * sometimes())
    own = nn.Linear(WIDTH, WIDTH).to(DEVICE)

    def route(module, inputs):
        tokens = all_to_all_single(torch.empty_like(inputs[0]), inputs[0])
        return all_to_all_single(torch.empty_like(tokens), own(tokens))

    net.norm.register_forward_pre_hook(route)
    if is_ignored:
        net.own, net._ddp_params_and_buffers_to_ignore = own, ["own.weight", "own.bias"]
    train(wrapped(net), optimizer_for(dict.fromkeys([*net.parameters(), *own.parameters()])), own_data())
    return nn.ModuleList([net, own])


def zero():
    """torch's, or each rank updates its share of the parameters and broadcasts it."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = wrapped(Net())
    parameters = list(model.parameters())
    if not sometimes():
        train(model, ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, lr=1e-2), own_data())
        return model
    optimizer = optimizer_for(parameters[RANK::SIZE])
    for batch in own_data():
        model.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        for number, parameter in enumerate(parameters):
            dist.broadcast(parameter.data, number % SIZE)
    return model


def deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    net = Net()
    settings = {"train_micro_batch_size_per_gpu": BATCH, "zero_optimization": {"stage": choices.randrange(4)}}
    engine, *_ = deepspeed.initialize(
        model=net, optimizer=torch.optim.AdamW(net.parameters(), lr=1e-2), config=settings
    )
    for batch in own_data():
        engine.backward(loss_of(engine, batch))
        engine.step()
    return net


def local_sgd():
    """With torch's hook and averager, or by hand."""
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hooks
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    net, period, variant = Net(), choices.choice([2, 5, 16, 25]), choices.randrange(3)
    model, optimizer = wrapped(net) if variant else net, optimizer_for(net.parameters())
    if variant == 2:
        model.register_comm_hook(hooks.PostLocalSGDState(None, dist.new_subgroups(1)[0], 3), hooks.post_localSGD_hook)
        train(model, PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(period, 3)), own_data())
        return net
    for step, batch in enumerate(batches(count=STEPS + period), 1):
        optimizer.zero_grad()
        with model.no_sync() if variant else contextlib.nullcontext():
            loss_of(model, batch).backward()
        optimizer.step()
        if step % period == 0:
            for parameter in net.parameters():
                dist.all_reduce(parameter.data)
                parameter.data /= SIZE
    return net


def gan():
    """The generator may step less often, and every rank may draw the same noise."""
    maker, critic = (
        wrapped(Net()),
        wrapped(nn.Sequential(nn.Linear(4, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1)).to(DEVICE)),
    )
    for_maker, for_critic, every = (
        optimizer_for(maker.parameters()),
        optimizer_for(critic.parameters()),
        1 + sometimes(),
    )
    noises = batches(share=100 + RANK * sometimes(), count=100)
    for step, ((_, real), (noise, _)) in enumerate(zip(own_data(), noises, strict=False)):
        if step % every == 0:
            for_maker.zero_grad()
            nn.functional.softplus(-critic(maker(noise))).mean().backward()
            for_maker.step()
        for_critic.zero_grad()
        with torch.no_grad():
            fake = maker(noise)
        scores = critic(torch.cat([-real, fake]))
        nn.functional.softplus(scores).mean().backward()
        for_critic.step()
    return nn.ModuleList([maker, critic])


def frozen_layers():
    """The frozen ones may be in the optimizer, and be thawed and wrapped anew for a second phase."""
    net = Net()
    net.body.requires_grad_(False)
    train(wrapped(net), optimizer_for(net.parameters() if sometimes() else net.head.parameters()), own_data())
    if sometimes():
        train(wrapped(net.requires_grad_()), optimizer_for(net.parameters()), own_data())
    return net


def compiled():
    """The model, or the whole step. The count of graphs and breaks goes into the weights, to be compared too."""
    from torch._dynamo.utils import counters

    net, is_whole = Net(), sometimes()
    model, optimizer = wrapped(net), optimizer_for(net.parameters())
    forward = model if is_whole else torch.compile(model, backend="aot_eager")

    def step(batch):
        optimizer.zero_grad()
        loss_of(forward, batch).backward()
        optimizer.step()

    for batch in own_data():
        (torch.compile(step, backend="aot_eager") if is_whole else step)(batch)
    counts = [counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())]
    net.counts = nn.Parameter(torch.tensor(counts, dtype=torch.float32))
    return net


def trainer():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

    set_seed(SEED)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=WIDTH, n_layer=1, n_head=2, attn_implementation="eager"))
    for module in (each for each in model.modules() if isinstance(each, nn.Dropout)):
        module.p *= HAS_DROPOUT
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (8 * BATCH * SIZE, 8))]
    arguments = TrainingArguments(
        "out",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=1 + sometimes(),
        gradient_checkpointing=sometimes(),
        warmup_steps=10 * sometimes(),
        eval_strategy="steps",
        eval_steps=7,
        save_steps=10,
        report_to=[],
        **({} if ON_GPU else {"use_cpu": True, "ddp_backend": "gloo"}),
    )
    Trainer(model, arguments, train_dataset=data, eval_dataset=data[:16]).train()
    return model


def lightning():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return loss_of(self.net, batch)

        def validation_step(self, batch):
            self.log("loss", loss_of(self.net, batch), sync_dist=True)

        def configure_optimizers(self):
            return optimizer_for(self.parameters())

    task, data = Task(), dataset()
    options = {"accumulate_grad_batches": 1 + sometimes(), "max_steps": STEPS, "logger": False}
    fitter = lightning.Trainer(accelerator=DEVICE.type, devices=SIZE, strategy="ddp", **options)
    fitter.fit(task, DataLoader(data, BATCH, shuffle=True), DataLoader(data, BATCH))
    return task


if __name__ == "__main__":
    run(globals())
