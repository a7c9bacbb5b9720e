"""One sample's tokens and its place on the device."""

import sys
from dataclasses import dataclass, field

from jaxinfer.config import SamplingParams
from jaxinfer.scheduler.back_off import BackOff
from jaxinfer.scheduler.batch import Tally

NO_SLOT = -1


@dataclass(frozen=True, eq=False)
class Caller:
    """One call of the API, such as a request to the server, with all of its prompts and samples."""

    client: str = ""  # each client has a prefix cache of its own
    priority: int = 0  # among the client's calls; the lowest goes first


ANYONE = Caller()


@dataclass
class PageTable:
    """A sequence's pages in one pool. Those before `first_held` are behind the window."""

    pages: list[int] = field(default_factory=list)
    first_held: int = 0
    num_sent: int = 0  # entries that the device has

    def held(self) -> list[int]:
        return self.pages[self.first_held :]


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """Always: committed <= computed. Steps in flight can take `computed` past `tokens`."""

    tokens: list[int]  # the prompt, then the output that has reached the host
    prompt_length: int
    max_length: int
    params: SamplingParams
    seed: int = 0
    index: int = 0
    stop_ids: frozenset[int] = frozenset()  # not sampled before `min_tokens`
    cache_salt: bytes = b""  # only sequences with equal salts share pages
    caller: Caller = ANYONE
    segment: int | None = None  # if set, the prompt is sparse, and is cut every so many tokens
    scores_prompt: bool = False  # prompt logprobs are still to come
    mask: bytes | None = None  # what a grammar bans next, which follows from the last token
    # Other samples of the prompt, which start once its pages can be shared.
    followers: list["Sequence"] = field(default_factory=list)

    computed: int = 0  # tokens whose keys and values a launched step writes
    committed: int = 0  # those whose step has come back finite
    cached_tokens: int | None = None  # the prefix hit when it first ran
    tally: Tally = field(default_factory=Tally)  # of the committed segments, cached ones included
    slot: int = NO_SLOT  # its row of the per-sequence state on the device, while it runs
    extended_rope: bool = False  # all of its keys have the frequencies for long sequences
    rope_limit: int = sys.maxsize  # the tokens that it can compute before it needs those
    admitted_at: int = 0  # orders the running sequences by age
    is_on_device: bool = False  # its slot has its sampling settings
    is_decoding: bool = False  # its slot has sampled a token, which is the next to compute
    num_tokens_sent: int = 0  # to the proposer
    may_speculate: bool = True
    back_off: BackOff = field(default_factory=BackOff)
    drafts_in_flight: bool = False
    tables: list[PageTable] = field(default_factory=list)
    page_hashes: list[bytes] = field(default_factory=list)
    epoch: int = 0  # rises when it leaves the device, which makes its rows in flight stale
    finished: bool = False

    @property
    def num_uncomputed_tokens(self) -> int:
        """Of those that the host knows."""
        return len(self.tokens) - self.computed

    @property
    def has_token_in_flight(self) -> bool:
        """Whether a launched step samples a token that has not reached the host."""
        return self.computed >= len(self.tokens)

    @property
    def next_segment(self) -> int:
        """Its length, or 0 if the next token is dense."""
        return max(0, min(self.segment or 0, self.prompt_length - self.computed))

    def choose_rope(self, original_length: int) -> None:
        """Only while it has no pages, since the keys of the two kinds must never mix."""
        extended = len(self.tokens) > original_length
        if extended != self.extended_rope:
            self.page_hashes.clear()
        self.extended_rope = extended
        self.rope_limit = sys.maxsize if extended else original_length

    def leave_device(self) -> None:
        """Forgets all that went with its slot."""
        self.slot = NO_SLOT
        self.computed = 0
        self.committed = 0
        self.num_tokens_sent = 0
        self.is_on_device = False
        self.is_decoding = False
        self.drafts_in_flight = False
        self.epoch += 1
