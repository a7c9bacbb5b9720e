"""The `generate` task: the model answers the user's own questions."""

from typing import ClassVar

from jaxinfer.config.base import Positive
from jaxinfer.experiments.tasks.base import truncate_middle
from jaxinfer.experiments.tasks.questions import Question, Questions
from jaxinfer.outputs import Prompt
from jaxinfer.tasks import Content, Encoder, Prediction, Row


class Generate(Questions):
    max_prompt_tokens: Positive | None = None

    sampling_defaults: ClassVar[None] = None

    def encode(self, row: Row, encoder: Encoder, seed: int) -> tuple[Row, Prompt]:
        content = self._with_system(row.content, encoder.is_chat)
        prompt = encoder.prompt(content, self.answer_prefix)
        return truncate_middle(row, prompt, self.max_prompt_tokens)

    def _row_content(self, content: Content, question: Question) -> Content:
        if self.few_shot and self.few_shot.count and (self.choices or self.choices_field):
            shown = self._whole_prompt(content)
            if not all(choice.strip() in shown for choice in question.fields["choices"]):
                raise ValueError(
                    f"{question.where}: the examples answer with letters, but the prompt does "
                    "not show the choices; add {choices:letters} to prompt_template"
                )
        return content

    def describe(self, row: Row) -> str:
        return self._whole_prompt(row.content)

    def upgraded(self, prediction: Prediction) -> Prediction:
        if "ground_truth" not in prediction or "error" in prediction:
            return prediction
        row = Row(prediction["id"], ground_truth=prediction["ground_truth"])
        return prediction | {"score": self.score(row, prediction["prediction"])}
