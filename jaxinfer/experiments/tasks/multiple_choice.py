"""The `multiple_choice` task: the model's answer is the choice with the highest log-likelihood."""

from string import ascii_uppercase
from typing import Any, ClassVar, Literal, NamedTuple

from jaxinfer.config import SamplingParams
from jaxinfer.experiments.likelihood import ChosenOutput, Continuation
from jaxinfer.experiments.tasks.few_shot import spaced
from jaxinfer.experiments.tasks.questions import Question, Questions
from jaxinfer.experiments.tasks.template import lettered
from jaxinfer.outputs import CompletionOutput, Prompt, RequestOutput
from jaxinfer.tasks import Content, Encoder, Prediction, Row
from jaxinfer.utils.errors import brief


class _Asked(NamedTuple):
    context: Content
    endings: list[str]  # the text that is scored for each choice


class MultipleChoice(Questions):
    chat: bool = False  # as in lm-eval
    continuation: Literal["text", "letter"] = "text"
    length_normalize: bool = False  # It divides by the characters, as lm-eval's `acc_norm` does.

    generates: ClassVar[bool] = False

    def token_cap(self) -> int:
        return 1  # The engine samples at least one token.

    def check_sampling(self, sampling: SamplingParams) -> None:
        idle = SamplingParams(
            temperature=0, max_tokens=1, seed=sampling.seed, steering=sampling.steering
        )
        for key, value in sampling:
            if value != getattr(idle, key):
                raise ValueError(f"multiple_choice generates nothing, so unset sampling.{key}")

    def encode(self, row: Row, encoder: Encoder, seed: int) -> tuple[Row, Prompt]:
        """As in lm-eval, spaces that end the context go with the continuation, as in a word."""
        content = self._with_system(row.content.context, encoder.is_chat)
        if isinstance(content, str) and not encoder.is_chat:
            return row, encoder.prompt((content + self.answer_prefix).rstrip())
        return row, encoder.prompt(content, self.answer_prefix.rstrip() or encoder.answer_header)

    def continuations(self, row: Row, context: Prompt, encoder: Encoder) -> list[Continuation]:
        """As in lm-eval, each choice is tokenized with its context, which is then cut off."""
        content = self._with_system(row.content.context, encoder.is_chat)
        is_plain = isinstance(content, str) and not encoder.is_chat
        if not is_plain and encoder.leaves_thought_open(context):
            raise ValueError(
                f"the choices would be scored inside a thought; {encoder.THOUGHT_HINT}"
            )
        found = []
        for ending in row.content.endings:
            if is_plain:
                whole = encoder.prompt(spaced(f"{content}{self.answer_prefix}", ending))
            else:
                whole = encoder.prompt(content, spaced(self.answer_prefix, ending))
            if not ending or not (tokens := whole.token_ids[len(context.token_ids) :]):
                raise ValueError(f"the choice {brief(ending)} has no tokens of its own to score")
            found.append(Continuation(tokens, len(ending) if self.length_normalize else 1))
        return found

    def describe(self, row: Row) -> str:
        prompt = self._whole_prompt(row.content.context)
        if self.continuation == "letter":
            return prompt
        return f"{prompt}\n\n[choices]\n{lettered(row.content.endings)}"

    def prediction(self, row: Row, request: RequestOutput, sample: CompletionOutput) -> Prediction:
        assert isinstance(sample, ChosenOutput)
        return {"choice_logprobs": sample.choice_logprobs}

    @property
    def _choice_columns(self) -> list[str]:
        return [] if self.choices else self.choices_field or ["choices"]

    def _row_content(self, content: Content, question: Question) -> Any:
        return _Asked(content, self._endings(question))

    def _example_answer(self, reference: str, question: Question) -> str:
        return self._endings(question)[ascii_uppercase.index(reference)]

    def _endings(self, question: Question) -> list[str]:
        choices = question.fields["choices"]
        return choices if self.continuation == "text" else list(ascii_uppercase[: len(choices)])
