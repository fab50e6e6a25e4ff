"""The plain data that every part of the package speaks, and its JSON form. Nothing here holds a tensor."""

import json
import os
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin

from lightning_inplace._python import StrEnum

FORMAT_VERSION = 1
MOST_BYTES = 128 * 2**20
MOST_LEVELS = 64
TRIVIAL_BYTES = 4 * 2**20  # a smaller peak gets no advice
_JSON_NAMES = {dict: "an object", list: "a list", str: "text", bool: "true or false", int: "a whole number"}


class Kind(StrEnum):
    """What sort of write is at fault. Later releases may add values, so `Conflict.kind` is a plain string."""

    INPLACE_FLAG = "inplace_flag"
    AUGMENTED_ASSIGNMENT = "augmented_assignment"
    UNDERSCORE_METHOD = "underscore_method"
    SLICE_ASSIGNMENT = "slice_assignment"
    OUT_ARGUMENT = "out_argument"
    OPAQUE_CALL = "opaque_call"
    SIBLING_VIEW = "sibling_view"
    SHAPE_ONLY = "shape_only"
    BATCH = "batch"
    BUFFER = "buffer"
    PARAMETER = "parameter"
    OPTIMIZER_STEP = "optimizer_step"
    KEPT_GRAPH = "kept_graph"
    UNCOUNTED_WRITE = "uncounted_write"
    LOST_WRITE = "lost_write"
    LEAF = "leaf"
    PROTECTED_VIEW = "protected_view"
    BACKWARD_HOOK = "backward_hook"
    OVERLAP = "overlap"
    UNSEEN = "unseen"
    FREED_GRAPH = "freed_graph"


class Cure(StrEnum):
    """What mends a loss that runs back into stale weights or an old graph. `DETACH` covers `no_grad` too."""

    DETACH = "detach"
    RECOMPUTE = "recompute"


class Action(StrEnum):
    """What a patch does. Later releases may add values, so `Patch.action` is a plain string."""

    SWITCH_FLAG = "switch_flag"
    SWITCH_ARGUMENT = "switch_argument"
    COPY_SAVED = "copy_saved"
    COPY_VIEW = "copy_view"
    COPY_BATCH = "copy_batch"
    RUN_EAGERLY = "run_eagerly"


class Status(StrEnum):
    """How the run stands."""

    OK = "ok"
    WARNED = "warned"
    REPAIRED = "repaired"
    FAILED = "failed"


@dataclass
class Frame:
    """One line of a stack. `source[start:end]` is the part of it that was running."""

    file: str
    line: int
    function: str = ""
    source: str = ""
    start: int = 0
    end: int = 0
    installed: bool = False


@dataclass
class Site:
    """Where an operation ran. `stack` leaves out the frameworks, the standard library and this package."""

    file: str
    line: int
    module: str = ""
    op: str = ""
    stack: list[Frame] = field(default_factory=list)
    module_class: str = ""
    built: Frame | None = None

    @property
    def frames(self) -> list[Frame]:
        """The lines worth showing: the site's own and, if that is in an installed package, the user's nearest."""
        if not self.stack:
            return [Frame(self.file, self.line)]
        own = [frame for frame in self.stack if not frame.installed]
        return self.stack[-1:] + (own[-1:] if self.stack[-1].installed else [])


@dataclass
class SavedTensor:
    """The tensor that backward needed. `role` is what it was to the saving operation, such as "its output"."""

    dtype: str
    shape: list[int]
    role: str
    saved_version: int
    current_version: int
    needed_by: str = ""


@dataclass
class StoryLine:
    """One line in the account of a fault. `label` says what happened there, such as "computed" or "used"."""

    label: str
    frame: Frame
    remark: str = ""


@dataclass
class Conflict:
    """One pair of write site and save site. `count` is how many saved tensors (or lost writes) it stands for."""

    kind: str
    write: Site
    save: Site | None
    silent: bool = False
    patchable: bool = False
    advice: str = ""
    count: int = 1
    possible: bool = False
    write_seen: bool = True
    tensor: SavedTensor | None = None
    overwritten_bytes: int = 0
    when: str = ""
    ranks: list[int] = field(default_factory=list)
    repaired: bool = False
    carrier: str | None = None
    cure: str | None = None
    story: list[StoryLine] = field(default_factory=list)
    follows: bool = False  # another line had overwritten the tensor already
    ignored: bool = False  # a silent fault that `ignore` says is known

    @property
    def is_open(self) -> bool:
        return not (self.repaired or self.ignored)

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for conflicts that name the same two sites."""
        return tuple(site and (site.file, site.line, site.module, site.op) for site in (self.write, self.save))


@dataclass
class Patch:
    """A repair in force. `extra_bytes` is the measured growth in memory kept for backward, per batch."""

    site: Site
    action: str
    extra_bytes: int = 0
    description: str = ""


@dataclass
class Layer:
    """One module's figures per batch, children included. The `own_` figures leave the children out."""

    name: str
    calls: int = 0
    forward_ms: float = 0.0
    backward_ms: float = 0.0
    output_bytes: int = 0
    saved_bytes: int = 0
    parameter_bytes: int = 0
    module_class: str = ""
    own_forward_ms: float = 0.0
    own_backward_ms: float = 0.0
    own_saved_bytes: int = 0
    allocated_bytes: int | None = None
    worst_saved_bytes: int | None = None  # `saved_bytes` in the batch in which this module kept most
    own_worst_saved_bytes: int | None = None
    own_parameter_bytes: int | None = None
    batches: int | None = None  # how many of the measured batches it ran in. The other figures are of those alone.


@dataclass
class StepTime:
    """A step's wall time in parts, without tracking's own. Each is the median over the tracked steps but the first."""

    data_ms: float = 0.0
    forward_ms: float = 0.0
    backward_ms: float = 0.0
    optimizer_ms: float = 0.0
    other_ms: float = 0.0

    @property
    def total_ms(self) -> float:
        return self.data_ms + self.forward_ms + self.backward_ms + self.optimizer_ms + self.other_ms


@dataclass
class MemoryParts:
    """What the memory on the model's device holds at one moment. `module` is the innermost that is running."""

    phase: str = "forward"  # or "backward", "optimizer" or "validation"
    module: str = ""
    parameter_bytes: int = 0
    gradient_bytes: int = 0
    optimizer_bytes: int = 0
    activation_bytes: int = 0
    other_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        kept = self.parameter_bytes + self.gradient_bytes + self.optimizer_bytes
        return kept + self.activation_bytes + self.other_bytes


@dataclass
class Activations:
    """The activations that some like modules have made, and that are alive at the peak."""

    modules: list[str]
    module_class: str = ""
    nbytes: int = 0


@dataclass
class Held:
    """What one of the user's names keeps alive. With no `name`, it is the variables of the frameworks' own code."""

    name: str
    nbytes: int
    graph_bytes: int = 0  # the part that is in the graphs behind its tensors


@dataclass
class Growth:
    """Memory that rises with each step. `site` made what stays, and `holder` is the user's name for what keeps it.

    Either is missing if it was not found. `advice` is a sentence with the edit.
    """

    bytes_per_step: int
    site: Site | None = None
    holder: str = ""
    advice: str = ""


@dataclass
class Memory(MemoryParts):
    """The worst batch that was measured. Its own parts are those at the peak, and add up to `peak_bytes`.

    If it `ran_out` of memory, the peak is the moment at which it did, and does not count the request that failed.
    """

    peak_bytes: int = 0
    module_class: str = ""
    device: str = "cpu"
    step: int = 0  # counted from 0
    ran_out: bool = False
    timeline: list[MemoryParts] = field(default_factory=list)  # in the order of events, with the peak among them
    largest_activations: list[Activations] = field(default_factory=list)
    withheld: list[str] = field(default_factory=list)  # why a checkpoint that might help most is not offered
    growth: Growth | None = None
    holders: list[Held] = field(default_factory=list)  # in place of a timeline, if an unmeasured batch ran out


@dataclass
class Saving:
    """One change that would lower the peak, with all else as it is. `lines` are the ones to edit."""

    action: str  # "inplace", "out_of_place" or "checkpoint"
    modules: list[str]
    peak_bytes_saved: int
    module_class: str = ""
    extra_ms: float = 0.0  # what a checkpoint adds to each batch
    advice: str = ""
    lines: list[Frame] = field(default_factory=list)


@dataclass
class AuditEntry:
    """One in-place site that touched the graph.

    `kept` says that the spared bytes would have lived until backward. A site that is not `checked` is not known to be
    safe or unsafe, as when no backward pass followed it.

    `peak_bytes_saved` and `ms_saved` say how much lower the peak and a batch's time are than if this site ran out of
    place. They are negative where in-place costs, and None if not known. Peaks do not add up, so
    `line_peak_bytes_saved` is the figure for all the sites that have the same `line`, changed together.
    """

    site: Site
    safe: bool
    spared_bytes: int = 0
    kept: bool = False
    reason: str = ""
    checked: bool = True
    peak_bytes_saved: int | None = None
    ms_saved: float | None = None
    line_peak_bytes_saved: int | None = None

    @property
    def line(self) -> tuple[object, ...]:
        """Equal for the sites with one verdict that one edit would change: at the flag, or else at the write."""
        where = self.site.built or self.site
        reason = "" if self.safe and self.site.built else self.reason  # one flag serves every call of its module
        return where.file, where.line, self.site.op, self.site.module_class, self.safe, self.checked, reason


@dataclass
class Solution:
    """Edits that `solve` has run. `name` is their file: `fix.diff`, or `choice_1.diff` and so on if intent decides."""

    name: str
    edits: list[str]
    evidence: str  # what was checked, and what they would train
    diff: str


@dataclass
class Attempt:
    """One edit that `solve` has tried, and what came of it."""

    edit: str
    result: str
    passed: bool = False


@dataclass
class Report:
    """Everything that a run found and measured.

    Example:
        >>> report = Report.load("lightning_logs/version_0/inplace")
        >>> [(each.write.file, each.write.line) for each in report.conflicts if each.is_open]
    """

    conflicts: list[Conflict] = field(default_factory=list)
    patches: list[Patch] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    audit: list[AuditEntry] = field(default_factory=list)
    status: str = Status.OK.value
    tracked_batches: int = 0
    whole_step: Layer | None = None
    peak_allocated_bytes: int | None = None
    diff: str = ""
    notes: list[str] = field(default_factory=list)
    format_version: int = FORMAT_VERSION
    error: str = ""
    unchecked: list[str] = field(default_factory=list)
    script: str = ""  # the file name of the program
    model: str = ""  # the classes of its top-level models
    has_ended: bool | None = None  # False while the run goes on or if it was killed, and None in an old report
    memory: Memory | None = None
    savings: list[Saving] = field(default_factory=list)
    diff_root: str = ""  # the folder that the diff's paths start from
    solutions: list[Solution] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    step_time: StepTime | None = None
    input_shape: list[int] = field(default_factory=list)  # of the model's first input, in the batch with the largest

    def __str__(self) -> str:
        from lightning_inplace.output.summary import summarize

        return summarize(self)

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        from lightning_inplace.output.notebook import report_html

        return report_html(self)

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Report":
        """Raises ValueError for anything but a report in a format that this release knows."""
        data = parse_json(text)
        version = data.get("format_version") if isinstance(data, dict) else None
        if not isinstance(version, int) or version < 1:
            raise ValueError("it has no format_version, so it is not a lightning-inplace report")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"it has format version {version}, and this release reads up to {FORMAT_VERSION}: "
                "upgrade lightning-inplace"
            )
        report: Report = from_plain(cls, data, "report")
        if report.status not in list(Status):  # it would pass for a healthy run's
            raise ValueError(f"report.status is damaged: it should be one of {', '.join(Status)}")
        # A report with no `repaired` fields patched all that it could, if it patched anything.
        for conflict, stored in zip(report.conflicts, data.get("conflicts", ()), strict=True):
            conflict.repaired = stored.get("repaired", conflict.patchable and report.status == Status.REPAIRED)
        return report

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Reads a `report.json`, given the file or its folder, local or at an fsspec URL."""
        import fsspec

        filesystem, location = fsspec.url_to_fs(os.fspath(path))
        if filesystem.isdir(location):
            location += "/report.json"
        try:
            with filesystem.open(location) as file:
                return cls.from_json(file.read(MOST_BYTES + 1))
        except ValueError as error:
            raise ValueError(f"cannot read {location}: {error}") from error


def parse_json(text: str | bytes) -> Any:
    """`json.loads`, within the limits on size and nesting."""
    if len(text) > MOST_BYTES:
        raise ValueError(f"it is larger than the limit of {MOST_BYTES >> 20} MiB")
    try:
        data = json.loads(text)
    except ValueError as error:
        raise ValueError(f"it is damaged, or is not JSON ({error})") from error
    except RecursionError:
        pass
    else:
        level = [data] if isinstance(data, (dict, list)) else []
        for _ in range(MOST_LEVELS):
            items = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
            level = [item for item in items if isinstance(item, (dict, list))]
        if not level:
            return data
    raise ValueError(f"it is nested deeper than the limit of {MOST_LEVELS} levels")


def from_plain(annotation: Any, value: Any, where: str = "") -> Any:
    """The inverse of `dataclasses.asdict`. Unknown fields are skipped, so adding one needs no new format version.

    Raises ValueError for a value of the wrong type, and says `where` it is.
    """
    if isinstance(annotation, UnionType):
        return None if value is None else from_plain(get_args(annotation)[0], value, where)
    is_record = is_dataclass(annotation)
    kind: Any = dict if is_record else get_origin(annotation) or annotation
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise ValueError(f"{where} is damaged: it should be {_JSON_NAMES.get(kind, 'a number')}")
    if kind in (int, float) and not abs(value) < 2**64:  # NaN too
        raise ValueError(f"{where} is damaged: the number is out of range")
    if kind is list:
        return [from_plain(get_args(annotation)[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    if not is_record:
        return value
    known = (each for each in fields(annotation) if each.name in value)
    given = {each.name: from_plain(each.type, value[each.name], f"{where}.{each.name}") for each in known}
    try:
        return annotation(**given)
    except TypeError as error:
        raise ValueError(f"{where} is damaged: {str(error).partition('() ')[2]}") from error
