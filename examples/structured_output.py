"""Constrain an answer to JSON that fits a pydantic model."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from jaxinfer import LLM, SamplingParams, StructuredOutputsParams


class Review(BaseModel):
    model_config = ConfigDict(extra="forbid")  # or the model may invent keys

    sentiment: Literal["positive", "negative"]
    stars: int = Field(ge=1, le=5)


llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
# The model does not see the schema, so the prompt describes it.
question = "Give this review's sentiment and 1 to 5 stars, as JSON: 'A wonderful film!'"
params = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(json=Review))

(result,) = llm.chat([{"role": "user", "content": question}], params)
review = Review.model_validate_json(result.outputs[0].text)
print(repr(review))
