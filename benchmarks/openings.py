"""Small programs that open as well-known ones do, for the start benchmark. Each stamps its first optimizer step."""

STAMP = """
import os, time
def stamp():
    with open(f"stepped.{os.environ['RANK']}", "w") as file:
        file.write(repr(time.time()))
    time.sleep(600)
"""
# Flat imports, a model in a file of its own, and settings that are overridden by executing another file.
NANOGPT = """
import os
import time
import math
import pickle
from contextlib import nullcontext

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.distributed import init_process_group

from tiny_gpt import Shape, TinyGpt
from stamp import stamp

rate, width = 6e-4, 32
precision = "bfloat16" if torch.cuda.is_available() else "float32"
exec(open("overrides.py").read())
init_process_group("gloo")
model = DistributedDataParallel(TinyGpt(Shape(width)))
optimizer = torch.optim.AdamW(model.parameters(), rate)
model(torch.from_numpy(np.arange(8))).sum().backward()
optimizer.step()
stamp()
"""
TINY_GPT = """
import inspect
from dataclasses import dataclass
import torch
import torch.nn as nn
from torch.nn import functional as F

@dataclass
class Shape:
    width: int = 64

class TinyGpt(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.tokens, self.head = nn.Embedding(16, shape.width), nn.Linear(shape.width, 16)

    @torch.no_grad()
    def sample(self, tokens):
        return F.softmax(self(tokens), -1)

    def forward(self, tokens):
        return self.head(self.tokens(tokens))
"""
TRAINS = """
class Stamp(TrainerCallback):
    def on_step_end(self, *arguments, **options):
        stamp()

def tiny_model():
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", vocab_size=32, n_embd=16, n_layer=1, n_head=2))

ROWS = {"input_ids": [list(range(8))] * 64, "labels": [list(range(8))] * 64}
ON_CPU = dict(use_cpu=True, ddp_backend="gloo", report_to=[], bf16=False)
"""
# datasets and evaluate come before torch, and a check of versions comes after the imports.
RUN_CLM = f"""
import logging
import sys
from dataclasses import dataclass, field

import datasets
import evaluate
import torch

import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, Trainer, TrainerCallback
from transformers import TrainingArguments, default_data_collator, set_seed
from transformers.testing_utils import CaptureLogger
from transformers.utils.versions import require_version
from stamp import stamp

require_version("datasets>=2")
{TRAINS}
rows = datasets.Dataset.from_dict(ROWS)
Trainer(tiny_model(), TrainingArguments("out", **ON_CPU), train_dataset=rows, callbacks=[Stamp()]).train()
"""
SFT = f"""
import argparse
import os

from accelerate import logging
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import ModelConfig, SFTConfig, SFTTrainer, TrlParser, get_peft_config
from stamp import stamp

logger = logging.get_logger(__name__)
{TRAINS}
words = Tokenizer(models.WordLevel(dict(end=0), "end"))
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
settings = SFTConfig("out", **ON_CPU)
SFTTrainer(tiny_model(), settings, None, Dataset.from_dict(ROWS), None, tokenizer, callbacks=[Stamp()]).train()
"""
LIGHTNING = """
from typing import Any

import hydra
import lightning
import torch
from omegaconf import DictConfig
from stamp import stamp

class Model(lightning.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.layer, self.rate = torch.nn.Linear(4, 1), rate
    def training_step(self, batch):
        return self.layer(batch).square().mean()
    def on_train_batch_end(self, *arguments):
        stamp()
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.rate)

@hydra.main(version_base=None, config_path="conf", config_name="train")
def main(config: DictConfig) -> Any:
    trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=2, logger=False)
    trainer.fit(Model(config.rate), torch.utils.data.DataLoader(torch.ones(16, 4), batch_size=2))

if __name__ == "__main__":
    main()
"""
PACKAGE = {
    "lab/__init__.py": '__version__ = "1.0"',
    "lab/log.py": "import logging\nlogger = logging.getLogger('lab')",
    "lab/models.py": "from torch import nn\ndef build() -> nn.Module:\n    return nn.Linear(8, 8)",
    "lab/train.py": """
import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record
from torch.distributed.fsdp import fully_shard

from lab.log import logger
from . import models
from stamp import stamp

@record
def main():
    dist.init_process_group("gloo")
    model = fully_shard(models.build())
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    stamp()

if __name__ == "__main__":
    main()
""",
}
PROGRAMS = {
    "nanoGPT": (
        {"stamp.py": STAMP, "nano.py": NANOGPT, "tiny_gpt.py": TINY_GPT, "overrides.py": "rate = 1e-3"},
        ["nano.py"],
    ),
    "Transformers' run_clm": ({"run_clm.py": RUN_CLM}, ["run_clm.py"]),
    "trl's SFT": ({"sft.py": SFT}, ["sft.py"]),
    "Lightning with Hydra": ({"fit.py": LIGHTNING, "conf/train.yaml": "rate: 0.1"}, ["fit.py"]),
    "a package run with `-m`": (PACKAGE, ["-m", "lab.train"]),
}
