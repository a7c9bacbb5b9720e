"""The `generate` task: the model answers the user's own questions."""

from typing import ClassVar

from jaxinfer.config.base import Positive
from jaxinfer.experiments.tasks.base import truncate_middle
from jaxinfer.experiments.tasks.questions import Questions
from jaxinfer.outputs import Prompt
from jaxinfer.tasks import Encoder, Prediction, Row


class Generate(Questions):
    max_prompt_tokens: Positive | None = None

    sampling_defaults: ClassVar[None] = None

    def encode(self, row: Row, encoder: Encoder, seed: int) -> tuple[Row, Prompt]:
        content = self._with_system(row.content, encoder.is_chat)
        prompt = encoder.prompt(content, self.answer_prefix)
        return truncate_middle(row, prompt, self.max_prompt_tokens)

    def describe(self, row: Row) -> str:
        return self._whole_prompt(row.content)

    def rescored(self, prediction: Prediction) -> Prediction:
        if "ground_truth" not in prediction or "error" in prediction:
            return prediction
        row = Row(prediction["id"], ground_truth=prediction["ground_truth"])
        return prediction | {"score": self.score(row, prediction["prediction"])}
