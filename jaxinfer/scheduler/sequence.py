"""One sample's tokens, its status and its pages."""

import sys
from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto

from jaxinfer.config import SamplingParams
from jaxinfer.scheduler.batch import Extras, History

NO_SLOT = -1


@dataclass(frozen=True, eq=False)
class Caller:
    """One call of the API, such as a request to the server, with all of its prompts and samples."""

    client: str = ""  # Each client has a prefix cache of its own.
    priority: int = 0  # Among a client's calls, the lowest value goes first.


ANYONE = Caller()


class Status(Enum):
    """A sequence goes down this list, and a preemption sends it back to the top."""

    WAITING = auto()  # It has no slot. A fork holds its parent's pages already.
    ADMITTED = auto()  # It has a slot, of which the device has not heard yet.
    PREFILLING = auto()  # Steps compute its known tokens, in chunks.
    DECODING = auto()  # Each step computes the token that its slot sampled last.
    SUSPENDED = auto()  # It has given up its slot, and keeps its pages only to be forked.
    FINISHED = auto()


@dataclass(slots=True)
class PageTable:
    """A sequence's pages in one pool."""

    pages: list[int] = field(default_factory=list)
    first_held: int = 0  # The pages before it are behind the window, and have been released.
    num_sent: int = 0  # The device has so many entries.
    # A fork also holds its parent's last page, until a batch has copied it into the last one here.
    copy_source: int | None = None
    num_dropped: int = 0  # By cuts. A new token's place is its position less this.

    def held(self) -> list[int]:
        return self.pages[self.first_held :]


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """Only the scheduler changes the fields from `status` on."""

    token_ids: list[int]  # The prompt, and then the output that has reached the host.
    prompt_length: int
    max_length: int
    params: SamplingParams
    seed: int = 0
    index: int = 0  # Among the samples of its prompt.
    stop_ids: frozenset[int] = frozenset()  # These are not sampled before `min_tokens`.
    cache_salt: bytes = b""  # Only sequences with equal salts find each other's cached pages.
    caller: Caller = ANYONE
    segment_size: int | None = None  # If it is set, the prompt is sparse, and is cut so often.
    extras: Extras | None = None
    always_banned: bytes | None = None  # Unlike a mask, it does not depend on the output.
    dense_tail: int = 0  # So many of a sparse prompt's last queries attend every key.
    decodes_sparsely: bool = False
    needs_prompt_logprobs: bool = False
    needs_prompt_states: bool = False
    # A grammar or a thinking budget bans these tokens next. No earlier position will have a mask.
    token_mask: bytes | None = None
    first_masked_position: int = sys.maxsize
    # The samples with the next indices. They fork from this one when its prompt has been computed.
    pending_forks: deque["Sequence"] | None = None

    status: Status = Status.WAITING
    # A launched step writes the keys of these tokens. With steps in flight, they can outnumber
    # `token_ids`.
    num_computed_tokens: int = 0
    num_committed_tokens: int = 0  # Their steps have come back finite.
    num_cached_tokens: int | None = None  # The prefix hit when it first ran.
    reserved_until: int = 0  # Decodes before this position need nothing of the cache.
    slot: int = NO_SLOT  # Its row of the per-sequence state on the device.
    page_tables: list[PageTable] = field(default_factory=list)  # One for each pool.
    page_hashes: list[bytes] = field(default_factory=list)
    extended_rope: bool = False  # All of its keys have the frequencies for long sequences.
    rope_limit: int = sys.maxsize  # It can compute so many tokens before it needs those.
    admitted_at: int = 0  # This orders the running sequences by age.
    epoch: int = 0  # It rises with each slot that is given up, which makes rows in flight stale.

    @property
    def is_finished(self) -> bool:
        return self.status is Status.FINISHED

    @property
    def context_length(self) -> int:
        return self.params.context_length(self.prompt_length)

    @property
    def num_uncomputed_tokens(self) -> int:
        """Of those that the host knows."""
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def has_token_in_flight(self) -> bool:
        """Whether a launched step samples a token that has not reached the host."""
        return self.num_computed_tokens >= len(self.token_ids)

    @property
    def next_segment_length(self) -> int:
        """It is 0 if the next token is dense."""
        if not self.segment_size:
            return 0
        return max(0, min(self.segment_size, self.context_length - self.num_computed_tokens))

    def history(self) -> History:
        return History(self.token_ids[: self.prompt_length], self.token_ids[self.prompt_length :])

    def make_sibling(self, index: int, max_length: int) -> "Sequence":
        """Another sequence for the same prompt. The two share one list of tokens for as long as
        they wait, since a long prompt takes megabytes."""
        return Sequence(
            self.token_ids,
            self.prompt_length,
            max_length,
            self.params,
            self.seed,
            index,
            self.stop_ids,
            self.cache_salt,
            self.caller,
            self.segment_size,
            self.extras,
            self.always_banned,
            self.dense_tail,
            self.decodes_sparsely,
        )
