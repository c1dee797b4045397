"""What a worker sees of its script's training. A checksum of 0 stands for nothing seen. No value of a weight or a
sample leaves the worker."""

from dataclasses import dataclass
from typing import Literal

Basis = Literal["ddp", "added", "mesh", "rest", "single", "alone"]
"""Why other ranks may hold the same parameters. DDP has wrapped them; they were added to its module afterwards; a
DTensor replicates them; nothing says so; one parameter of that rest; or they are meant to differ."""
Forward = Literal["unseen", "wrapped", "bypassed", "no-sync"]


@dataclass(frozen=True)
class Part:
    """Some of an optimizer's parameters, just before a step."""

    key: str
    """Equal on the ranks that may hold the same ones."""
    basis: Basis
    weights: int
    previous: int = 0
    """`weights` at the check before."""
    start: int = 0
    gradients: int = 0
    """Of a sample of the gradients of that step."""
    previous_gradients: int = 0
    copies: int = 0
    """How many ranks hold them, where DDP or a DTensor says so."""
    moved: float = 0.0
    """How far a sample of them is from its start. 0 where rounding would blur that."""
    may_be_own: bool = False
    """Ranks may begin equal in it and mean to part: it began constant, or is in no module, as an input is."""
    signs: int = 0
    """Of a single parameter's gradient at all checks so far, once they are too many to agree by chance."""
    forward: Forward = "unseen"
    site: str = ""
    """The line that bypasses DDP."""
    wrapper: str = ""
    """The variable whose `.module` that line uses."""


@dataclass(frozen=True)
class Habits:
    """What the script does that may explain why its ranks' weights differ."""

    first_loss: int = 0
    rewrites_weights: bool = False
    """Something other than the optimizer has changed them, as local SGD's averaging does."""
    may_average_weights: bool = False
    """Its code looks as if it will."""
    splits_model: bool = False
    """It sends activations to other ranks."""
    shards_data_only: bool = False
    """It has a DistributedSampler for all ranks, and exchanges no gradients."""


@dataclass(frozen=True)
class Outset:
    """How a rank stood before its first step."""

    weights: int
    writes: int
    """Of how often each parameter had been written in place. Loading a state adds to that."""
    has_loaded: bool
    resumed_from: int | None = None


@dataclass(frozen=True, kw_only=True)
class WeightCheck:
    optimizer: str
    """Equal on the ranks whose optimizers are alike."""
    steps: int
    """That this optimizer had taken."""
    step: int
    """The same moment, as the script would number it."""
    previous_step: int = 0
    parts: tuple[Part, ...] = ()
    habits: Habits = Habits()
    in_world: bool = True
    """The rank is in a process group of the job's size."""
    on_gpu: bool = False
    rates: tuple[float, ...] = ()
    """The learning rates of the step before."""
    all_rates: int = 0
    """Of those of all steps so far."""
    stillness: Literal["", "no-gradients", "zero-rate", "scheduled-zero-rate", "zero-gradients"] = ""
    """Why no weight has moved so far, in spite of backward passes."""
    outset: Outset | None = None
    parameters: bytes = b""
    """Each one's keys, name and checksum, as compressed JSON. The node keeps it until it is asked."""

    @property
    def shapes(self) -> str:
        """Equal for the optimizers of one model, or of its copies."""
        return self.optimizer.partition(":")[0]


@dataclass(frozen=True)
class NotFinite:
    step: int
    loss_step: int | None = None
    """Since when this rank's own loss has not been finite, if that came before the weights."""
    site: str = ""
    parameter: str = ""
    """Empty if it is only the loss."""


@dataclass(frozen=True)
class Batches:
    """What the model has trained on in a few early steps."""

    team: str
    """Equal on the ranks that average their gradients."""
    steps: tuple[int, ...]
    inputs: tuple[int, ...]
    """Empty for a compiled model."""
    outcomes: tuple[int, ...]
    """Of the losses and some activations."""
    dropout_seed: int = 0
    """0 for a model that has no dropout."""


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """One of the first passes of a shuffling sampler whose batches were trained on."""

    loader: str
    number: int
    order: int
    follows_whole_epoch: bool = False
    is_from_its_start: bool = True
    """The script has not skipped its first batches."""
    may_set_epoch: bool = False
    shards: int = 0
    """The last three are a stock DistributedSampler's."""
    shard: int = 0
    seed: int = 0


@dataclass(frozen=True)
class Save:
    """A call of torch.save."""

    step: int
    path: str = ""
    place: str = ""
    """Equal only for one file, between the same two collectives."""
    site: str = ""


@dataclass(frozen=True)
class Observation:
    """It has one of these."""

    rank: int
    check: WeightCheck | None = None
    not_finite: NotFinite | None = None
    batches: Batches | None = None
    epoch: Epoch | None = None
    save: Save | None = None


@dataclass(frozen=True)
class Observed:
    """From a worker to its node, and from there to the coordinator."""

    observations: tuple[Observation, ...]


@dataclass(frozen=True)
class Trained:
    """What a later attempt is compared with. It is stored in the report, for a job that is requeued."""

    version: int = 1
    outsets: tuple[Outset, ...] = ()
    """The first attempt's, for its first few ranks."""
    has_trained: bool = False
    has_saved: bool = False
    orders: tuple[int, ...] = ()
    """Rank 0's, in the first two epochs that differed."""
