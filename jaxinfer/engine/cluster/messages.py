"""What host 0 tells the others. It travels as JSON, so that a message can never run code."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, TypeAdapter

from jaxinfer.outputs import RequestOutput, Stats
from jaxinfer.scheduler.batch import Batch, BatchResult


@dataclass
class Launch:
    """If host 0 has no device in the replica, the replica's first host sends it the result."""

    replica: int
    batch: Batch
    kind: Literal["launch"] = "launch"


@dataclass
class Deltas:
    """Deltas without their prompts, which every host has."""

    call: int
    deltas: list[RequestOutput]
    stats: Stats | None  # They are sent when a request has finished.
    kind: Literal["deltas"] = "deltas"


@dataclass
class NextCall:
    """Host 0's program has begun another call."""

    kind: Literal["next call"] = "next call"


Order = Launch | Deltas | NextCall
ORDER_JSON: TypeAdapter[Order] = TypeAdapter(
    Annotated[Order, Field(discriminator="kind")],
    config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"),
)
RESULTS_JSON = TypeAdapter(BatchResult)


def results_topic(replica: int) -> str:
    return f"results/{replica}"
