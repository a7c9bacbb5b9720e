"""One sample's tokens and its place on the device."""

from dataclasses import dataclass, field

from jaxinfer.config import SamplingParams
from jaxinfer.scheduler.back_off import BackOff
from jaxinfer.scheduler.plan import Tally


@dataclass
class PageTable:
    """A sequence's pages in one pool. Those before `first_held` are behind the window."""

    pages: list[int] = field(default_factory=list)
    first_held: int = 0

    def held(self) -> list[int]:
        return self.pages[self.first_held :]


@dataclass(eq=False, slots=True)
class Sequence:
    """Always: committed <= computed <= known."""

    tokens: list[int]  # the prompt, then the output that has reached the host
    prompt_length: int
    max_length: int
    params: SamplingParams
    seed: int = 0
    index: int = 0
    stop_ids: frozenset[int] = frozenset()  # not sampled before `min_tokens`
    cache_salt: bytes = b""  # only sequences with equal salts share pages
    segment: int | None = None  # if set, the prompt is sparse, and is cut every so many tokens
    scores_prompt: bool = False  # prompt logprobs are still to come
    mask: bytes | None = None  # what a grammar bans next, which follows from the last token
    # Other samples of the prompt, which start once its pages can be shared.
    followers: list["Sequence"] = field(default_factory=list)

    computed: int = 0  # tokens whose keys and values a launched step writes
    committed: int = 0  # those whose step has come back finite
    drawing: int = 0  # tokens sampled by steps in flight
    cached_tokens: int | None = None  # the prefix hit when it first ran
    tally: Tally = field(default_factory=Tally)  # of the committed segments, cached ones included
    slot: int | None = None  # its row of the per-sequence state on the device, while it runs
    repeats_left: int = 0  # steps that will need no chunk
    has_history_on_device: bool = False
    told: int = 0  # tokens that the proposer has had
    may_speculate: bool = True
    back_off: BackOff = field(default_factory=BackOff)
    awaits_verdict: bool = False  # its step in flight may accept drafts
    tables: list[PageTable] = field(default_factory=list)
    page_hashes: list[bytes] = field(default_factory=list)
    epoch: int = 0  # rises when it leaves the device, which voids its steps in flight
    finished: bool = False

    @property
    def known(self) -> int:
        return len(self.tokens) + self.drawing

    @property
    def uncomputed(self) -> int:
        """The tokens that the next step could take. The very last one is never computed."""
        return 0 if self.known >= self.max_length else self.known - self.computed

    @property
    def next_segment(self) -> int:
        """Its length, or 0 if the next token is dense."""
        return max(0, min(self.segment or 0, self.prompt_length - self.computed))
