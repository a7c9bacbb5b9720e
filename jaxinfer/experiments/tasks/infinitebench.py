"""InfiniteBench's twelve subsets, from their JSON Lines files or from the hub."""

import importlib.util
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import field_validator, model_validator

from jaxinfer.config.base import Name, Positive
from jaxinfer.experiments.records import read_records
from jaxinfer.experiments.records.fields import Columns, fields_of
from jaxinfer.experiments.tasks.base import WordedTask, row_id, truncate_middle
from jaxinfer.experiments.tasks.template import fill, lettered, require_fields, template_fields
from jaxinfer.outputs import Prompt
from jaxinfer.scoring import benchmarks
from jaxinfer.tasks import Encoder, Row
from jaxinfer.utils.errors import brief, first_line, suggest

DATASET = "xinrongzhang2022/InfiniteBench"
OPTION_FIELDS = [f"option_{letter.lower()}" for letter in benchmarks.LETTERS]
FIELDS = ("context", "input", "question", "options", *OPTION_FIELDS, "func", "func_call", "prefix")


class Subset(NamedTuple):
    score: Callable[[str, benchmarks.References], float]
    cap: int
    instruction: str
    question: str

    @property
    def template(self) -> str:
        return f"{self.instruction}\n\n{{context}}\n\n{self.question}"


_HIDDEN = "Something important is hidden in the long text below. You will be asked about it."
_BOOK = "Read this book. A question follows it."
_NUMBER_ONLY = "{input} Answer with the number only."
_LETTER_ONLY = '{options}\n\nReply in the form "The answer is: LETTER".'
SUBSETS = {
    "passkey": Subset(benchmarks.first_digits, 24, _HIDDEN, _NUMBER_ONLY),
    "number_string": Subset(benchmarks.first_digits, 32, _HIDDEN, _NUMBER_ONLY),
    "kv_retrieval": Subset(
        benchmarks.whole_words, 112, "Look up one key in this JSON object.", "{input}"
    ),
    "math_find": Subset(benchmarks.first_number, 24, "Study this list of numbers.", _NUMBER_ONLY),
    "math_calc": Subset(
        benchmarks.integer_prefix,
        120_000,
        "Work through this sum from left to right.",
        "List the running total after each operation, separated by commas, and nothing else.",
    ),
    "code_run": Subset(
        benchmarks.last_integer,
        32,
        "Read these Python functions.",
        "What does {func_call} return? Answer with the number only.",
    ),
    "code_debug": Subset(
        benchmarks.chosen_function,
        32,
        "One function in this code has been broken on purpose.",
        "Which function is it?\n" + _LETTER_ONLY,
    ),
    "longbook_choice_eng": Subset(benchmarks.chosen_option, 40, _BOOK, "{input}\n" + _LETTER_ONLY),
    "longbook_qa_eng": Subset(benchmarks.word_f1, 40, _BOOK, "{input} Answer in a few words."),
    "longbook_qa_chn": Subset(
        benchmarks.character_f1, 120, "下面是一本书。书后有一个问题。", "{input}\n只用几个字作答。"
    ),
    "longbook_sum_eng": Subset(
        benchmarks.rouge_lsum, 1200, "Read this book.", "Write a summary of the book."
    ),
    "longdialogue_qa_eng": Subset(
        benchmarks.any_name,
        40,
        "In this script, one speaker's name is written as $$MASK$$.",
        "Who is $$MASK$$? Answer with the name only.",
    ),
}
_HAVE_OPTIONS = ("code_debug", "longbook_choice_eng")
_HAVE_NUMBERS = ("math_find", "math_calc", "code_run")
_HAVE_DEPTHS = ("passkey", "number_string", "kv_retrieval")


class InfiniteBench(WordedTask):
    subset: str
    input: Name | None = None  # a file, or the folder with SUBSET.jsonl; by default, the hub's
    samples: Positive | None = None  # only the first so many
    answer_prefix: str = ""
    max_prompt_tokens: Positive | None = None

    @field_validator("subset")
    @classmethod
    def _known_subset(cls, name: str) -> str:
        if name not in SUBSETS:
            raise ValueError(f"{brief(name)} is not known; {suggest(name, SUBSETS)}")
        return name

    @model_validator(mode="after")
    def _check_template(self) -> Self:
        require_fields(self._template, FIELDS, "context")
        return self

    @property
    def _template(self) -> str:
        return self.prompt_template or SUBSETS[self.subset].template

    def token_cap(self) -> int:
        return SUBSETS[self.subset].cap

    def read(self) -> Iterator[Row]:
        if self.subset == "longbook_sum_eng" and not importlib.util.find_spec("rouge_score"):
            raise ValueError("longbook_sum_eng needs rouge-score: pip install 'jaxinfer[eval]'")
        for number, (where, record) in enumerate(read_records(self._file(), ["context"])):
            yield self._row(where, record, number)
            if number + 1 == self.samples:
                return

    def encode(self, row: Row, encoder: Encoder, seed: int) -> tuple[Row, Prompt]:
        # math_calc's cap alone would fill most models.
        room = min((row.max_tokens or 1) + encoder.thinking_room, encoder.max_length // 2)
        prompt = encoder.prompt(fill(self._template, row.content), self.answer_prefix)
        return truncate_middle(row, prompt, self.max_prompt_tokens or encoder.max_length - room)

    def score(self, row: Row, text: str) -> float:
        return SUBSETS[self.subset].score(text, row.ground_truth)

    def describe(self, row: Row) -> str:
        return row.content.get("input", "")

    def _file(self) -> Path:
        name = f"{self.subset}.jsonl"
        if self.input:
            return Path(self.input) / name if Path(self.input).is_dir() else Path(self.input)
        import huggingface_hub

        try:
            return Path(huggingface_hub.hf_hub_download(DATASET, name, repo_type="dataset"))
        except Exception as error:  # The hub's client raises its HTTP library's errors too.
            raise ValueError(
                f"the hub did not supply {name} from {DATASET} ({first_line(error)[:200]}); "
                "name a copy with task.input=FILE"
            ) from None

    def _row(self, where: str, record: Any, number: int) -> Row:
        fields = fields_of(where, record) if isinstance(record, dict) else {}
        context = fields.get("context", fields.get("content"))
        if not isinstance(context, str) or not context:
            raise ValueError(f"{where}: expected an object with a 'context', not {brief(record)}")
        answers = _answers(where, fields.get("answer"), self.subset in _HAVE_NUMBERS)
        content = {"context": context} | _question_fields(fields.get("input"))
        if self.subset in _HAVE_OPTIONS:
            options = _options(where, fields.get("options"), answers[0])
            answers = [answers[0], benchmarks.LETTERS[options.index(answers[0])]]
            content |= dict(zip(OPTION_FIELDS, options, strict=False))
            content["options"] = lettered(options)
        for name in template_fields(self._template):
            if name not in content:
                raise ValueError(f"{where}: the record gives nothing for the prompt's {{{name}}}")
        labels = {}
        if self.subset in _HAVE_DEPTHS and (found := context.find(answers[0])) >= 0:
            labels["depth"] = (math.floor(10 * found / len(context)) + 0.5) / 10
        identity = row_id(where, fields.get("id"), number)
        columns = Columns({key: value for key, value in fields.items() if value is not context})
        return Row(identity, content, answers, labels, self.token_cap(), where, columns)


def _answers(where: str, value: Any, numeric: bool) -> list[str]:
    items = value if isinstance(value, list) else [value]
    if len(items) == 1 and isinstance(items[0], list):
        items = items[0]
    if not items or not all(isinstance(item, str | int | float) and item != "" for item in items):
        raise ValueError(f"{where}: expected an 'answer' of text or numbers, not {brief(value)}")
    answers = list(map(str, items))
    if numeric:
        answers = re.findall(r"[^\s,\[\]]+", " ".join(answers))  # A list may be saved as text.
        if not answers or not all(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", x) for x in answers):
            raise ValueError(f"{where}: the answer should be a number, not {brief(value)}")
    return answers


def _options(where: str, value: Any, answer: str) -> list[str]:
    options = list(map(str, value)) if isinstance(value, list) else []
    if answer not in options or len(options) > len(benchmarks.LETTERS):
        raise ValueError(
            f"{where}: expected up to four 'options', the answer {brief(answer)} among them, not "
            f"{brief(value)}"
        )
    return options


def _question_fields(question: Any) -> dict[str, str]:
    """Returns the question, and the parts of it that the benchmark's official templates name."""
    if not isinstance(question, str):
        return {}
    fields = {"input": question, "question": question}
    if call := re.search(r"(func_[0-9]+)\(-?[0-9]+\)", question):
        fields |= {"func_call": call[0], "func": call[1]}
    if wanted := re.search(r"(The .{1,200}) of", question):
        fields["prefix"] = f"What is {wanted[1].lower()} in the following list?"
    return fields
