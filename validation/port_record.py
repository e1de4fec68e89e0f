"""What a port has learned, decided and written. It is the `port` of the evidence."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

#: Who has to fix a fault. Each is one task of a port.
type Part = Literal["model", "data", "config"]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Line(_Record):
    """A line of a file, with its text."""

    file: str
    number: int
    text: str


class ModelFacts(_Record):
    """What the probe found of the model. Code is given as Python expressions.

    Attributes:
        load: Builds it from `path` and `extra`.
        from_config: Builds it without weights, if it has a constructor that can.
        takes_any_option: Whether its loader has `**kwargs`.
        has_weights: Whether its path holds weights.
        untrained: The parameters that loading leaves as they were initialized.
        arguments: Those of `forward`.
        output: What `forward` returns, in words.
        loss: Takes the loss from `output`.
        items: Counts what the loss is the mean of, if that is not the samples.
        summed: Whether the loss is a sum instead.
        splits: Whether the loss of a batch follows from those of its parts.
        blocks: The classes that repeat in a list of layers.
        tied: The names of each parameter that has several.
    """

    name: str
    defined: Line | None = None
    forward: Line | None = None
    load: str
    from_config: str | None = None
    takes_any_option: bool
    has_weights: bool
    untrained: list[str]
    parameters: int
    parameter_names: list[str]
    arguments: list[str]
    output: str
    loss: str
    items: str | None = None
    summed: bool
    splits: bool
    blocks: list[str]
    tied: list[list[str]]


class DataFacts(_Record):
    """What the probe found of the dataset. Code is given as Python expressions.

    Attributes:
        build: Builds it from `path`, `image_root` and `extra`.
        takes_any_option: Whether it has `**kwargs`.
        read: How many of its samples were read and collated.
        collate: Makes a batch of `samples`.
        fields: Takes each of the model's inputs from `batch`.
        shapes: The type and shape of each of them.
        for_loss: Those of them that go to the loss, and not to `forward`.
        guessed: Those that were matched by their place alone.
        unused: What a batch holds beside them.
    """

    name: str
    defined: Line | None = None
    build: str
    takes_any_option: bool
    samples: int
    read: int
    collate: str
    fields: dict[str, str]
    shapes: dict[str, str]
    for_loss: list[str]
    guessed: list[str]
    unused: list[str]


class Probe(_Record):
    """What running the entry points showed.

    Attributes:
        modules: The files of the source, by the names that they have in the expressions.
        first_loss: The source's loss on its first samples.
    """

    modules: dict[str, str]
    model: ModelFacts
    data: DataFacts
    first_loss: float


class OptimizerFacts(_Record):
    """One of a script's optimizers: its class, its options, and each group's names and options."""

    name: str
    code: str
    options: str
    groups: list[tuple[list[str], str]]


class Recording(_Record):
    """What a training script did in its first steps.

    Attributes:
        model: Its expression for the model, which is of the class `name`.
        call: Where it has a batch, and calls the model.
        update: Where it changes the weights.
        loop: For each file, the `Lines` that make its batches and set its rates.
        unfollowed: Lines that would change its training, but need or change the model.
        fields: Its expression for each tensor of a batch.
        forward: The lines that make `loss` of them, unless `unwritten` says why there are none.
        carried: What each pass leaves for the next: its expression, shape and type.
        count: What the loss is the mean of, if a batch can be cut by its rows.
        modes: Whether a module is training, where that differs from the one around it.
        skips_unused: Whether a gradient of zeros alone can be taken for none.
        untrained: The weights that then stay as they are, for having had none.
        scheduled: The optimizers' settings that change from step to step.
        rate: For an update by hand, its expression for the rate.
        average: The decay of its running average of the weights.
    """

    model: str
    name: str
    parameters: int
    parameter_names: list[str]
    blocks: list[str]
    call: Line
    update: Line
    loop: dict[str, dict[str, Any]]
    unfollowed: list[Line]
    fields: dict[str, str]
    shapes: dict[str, str]
    forward: list[str]
    unwritten: str | None = None
    carried: list[tuple[str, tuple[int, ...], str]]
    count: str | None = None
    has_dropout: bool
    modes: dict[str, bool]
    skips_unused: bool
    untrained: list[str]
    batches_differ: bool
    accumulation: int
    clip: float
    optimizers: list[OptimizerFacts]
    scheduled: list[str]
    rate: str | None = None
    average: float | None = None
    losses: list[float | None]

    def shares(self, ranks: int) -> int:
        """Say among how many of some ranks each batch is shared."""
        return 1 if self.accumulation % ranks == 0 and not self.carried else ranks


#: What is known of a source, with a command or without.
type Known = Probe | Recording


class Claim(_Record):
    """One thing that is known, with what shows it.

    Attributes:
        line: A line of a file, which holds the word `says`. For a contract, that of its trial.
        probe: A dotted name in the probe's record, which has `value`.
        failure: What went wrong in a contract's trial, if anything did.
    """

    about: Literal["source", "target", "contract"]
    owner: Part
    topic: str
    text: str
    line: Line | None = None
    says: str = ""
    probe: str | None = None
    value: Any = None
    failure: str | None = None


class Similar(_Record):
    """A plugin or a family that megaferry knows, and the words that it shares with the source."""

    name: str
    kind: Literal["plugin", "family"]
    score: float
    shared: list[str]


class Risk(_Record):
    """Something that the gates do not settle."""

    phase: Literal["knowledge", "verification"]
    owner: Part
    severity: Literal["low", "medium", "high"]
    text: str
    action: str


class Entry(_Record):
    """An entry point or an asset of the source, what it needs, and what stands for it after."""

    kind: str
    source: str
    needs: list[str]
    target: str


class Item(_Record):
    """One point of a contract: what the source has, and whether that serves as it is."""

    owner: Part
    name: str
    contract: str
    source: str
    verdict: Literal["reusable", "must adapt"]
    how: str


class Change(_Record):
    """A file in the target.

    Attributes:
        tried: The adaptations that were tried before, each with why it failed.
        proposal: Where a file is kept with the user's edits, what would be generated now.
    """

    owner: Part
    path: str
    sha256: str
    status: Literal["written", "unchanged", "edited"]
    adaptation: str
    tried: list[str] = []
    proposal: str | None = None


class Check(_Record):
    """One thing that a gate has tried. `subject` is the method or the setting that it is about."""

    gate: str
    owner: Part
    subject: str
    text: str
    passed: bool


class PortRecord(_Record):
    """The phases of a port. One that has not run has nothing here.

    Attributes:
        recording: In place of `probe`, for a spec with a command.
        caveats: What its verdict has to say.
        learning_rate: The one that the source's script states for Adam.
        train_command: Trains the result.
    """

    probe: Probe | None = None
    recording: Recording | None = None
    caveats: list[str] = []
    learning_rate: float | None = None
    claims: list[Claim] = []
    similar: list[Similar] = []
    risks: list[Risk] = []
    inventory: list[Entry] = []
    items: list[Item] = []
    changes: list[Change] = []
    checks: list[Check] = []
    train_command: str | None = None

    @property
    def known(self) -> Known | None:
        """Whichever it has."""
        return self.recording or self.probe

    def __add__(self, other: "PortRecord") -> "PortRecord":
        pairs = ((name, own, getattr(other, name)) for name, own in self)
        return PortRecord(**{n: a + b if isinstance(a, list) else b or a for n, a, b in pairs})
