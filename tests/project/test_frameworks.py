"""Other people's training code runs unchanged, warm, and ends as it does under torchrun."""

import pytest
from support import BIN, FORGELAUNCH

pytestmark = pytest.mark.compiler

FSDP = """
import torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
model = fully_shard(torch.nn.Linear(8, 8), mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(3):
    model(torch.full((2, 8), RANK + 1.0)).square().sum().backward()
    optimizer.step()
note("result", [list(model.weight.to_local().shape), model.weight.full_tensor().sum().item()])
dist.barrier()
dist.destroy_process_group()
"""
LIGHTNING = """
import lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        return self.layer(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
lightning.seed_everything(0)
model, (nodes, devices) = Model(), map(int, sys.argv[1:] or (1, 2))
trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", num_nodes=nodes, devices=devices, max_epochs=1)
trainer.fit(model, torch.utils.data.DataLoader(torch.arange(64.0).reshape(16, 4), batch_size=2))
note("result", [trainer.global_rank, trainer.world_size, model.layer.weight.sum().item()])
"""
HYDRA = """
import hydra, torch, torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(config):
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.tensor(config.rate))
    note("result", [float(total), config.label, HydraConfig.get().job.name])
    dist.destroy_process_group()
main()
"""


@pytest.mark.parametrize(
    ("text", "arguments"),
    [(FSDP, []), (LIGHTNING, []), (HYDRA, ["rate=0.25", "+label=${rate}", "--config-name", "config"])],
    ids=["FSDP", "Lightning", "Hydra"],
)
def test_it_runs_warm_with_torchruns_result(work, text, arguments):
    work.write("conf/config.yaml", "rate: 1.0")
    script = work.script(text)
    work.spawn(BIN / "torchrun", "--standalone", "--nproc-per-node=2", script, *arguments).ends(0)
    expected = work.notes("result")
    for path in work.path.glob("result.*"):
        path.unlink()
    report = work.run(2, script, *arguments).ends(0).report
    assert (len(expected), work.notes("result")) == (2, expected)
    assert (report["nodes"][0]["start"], report["warnings"]) == ("warm", [])


@pytest.mark.parametrize(
    "launch",
    [
        pytest.param(["--ntasks-per-node=2", FORGELAUNCH, "run", "--nproc-per-node=2"], marks=pytest.mark.long),
        pytest.param(["--ntasks-per-node=1", "srun", FORGELAUNCH, "run", "--nproc-per-node=2"], marks=pytest.mark.long),
        ["--ntasks-per-node=2", "srun", FORGELAUNCH, "run"],
    ],
    ids=["bare", "a task a node", "a task a worker"],
)
def test_lightning_takes_our_ranks_and_not_slurms(work, make_lab, launch):
    lab = make_lab(2, slurm="24.11")
    report = work.spawn(*lab.on("login"), "salloc", "-N2", *launch, work.script(LIGHTNING), "2", "2").ends(0).report
    results = work.notes("result")
    assert results == {rank: [rank, 4, results[0][2]] for rank in range(4)}
    assert [node["start"] for node in report["nodes"]] == ["warm", "warm"]
