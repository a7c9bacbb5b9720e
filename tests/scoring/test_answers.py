"""Finding an answer in an output, and comparing it, through the public `score`."""

import random
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from jaxinfer.scoring.registry import EXTRACTORS, METRICS, find_extractor
from jaxinfer.tasks import score


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("9 * 2 = $<<9*2=18>>18 a day.\n#### 18", "18", "2"),
        ("It costs $1,250.50.", "1250.5", "250.5"),
        ("The loss is -$5", "-5", "5"),
        ("So x = \N{MINUS SIGN}3", "-3", "3"),
        ("答案是-7。", "-7", "7"),
        ("16-3", "3", "-3"),
        ("pages 10\N{EN DASH}12", "12", "-12"),
        ("the numbers 1,2,3", "3", "123"),
        ("about 3/4 of it", "0.75", "4"),
        ("2 1/2 cups", "2.5", "0.5"),
        (r"\boxed{-\dfrac{3}{4}}", "-0.75", "4"),
        (r"$\frac12$", ".5", "12"),
        (r"\$10{,}000", "10000", "0"),
        ("1 000 000 people", "1e6", "0"),
        ("Rs 1,00,000", "100000", "0"),
        ("1.2 million", "1,200,000", "1.2"),
        ("18 m^2 of CO2", "18", "2"),
        ("**40%**", "40", "0.4"),
        (r"x \approx3.14", "3.14", "14"),
        (r"It is 7 \times 10^{9}", r"7e9", r"5 \times 10^3"),
        ("2.5 x 10^-3", r"25 \cdot 10^{-4}", "10"),
        ("USD1,250", "1250", "250"),
        ("7 boxes of size A4.5", "7", "5"),
        ("So 3 bags. Total: _42_", "42", "3"),
        ("wait...5", "5", "0.5"),
        ("12345678901234567891", "12345678901234567891", "12345678901234567890"),
    ],
)
def test_the_last_number_counts_by_its_value(text, right, wrong):
    scores = [score(text, x, metric="number", extract="last_number") for x in (right, wrong)]
    assert scores == [1, 0]


@pytest.mark.quick
def test_numbers_are_read_as_python_formats_them():
    rng = random.Random(0)
    for _ in range(300):
        value = Decimal(rng.randrange(-(10**9), 10**9)).scaleb(-rng.randrange(4))
        text = f"After 3 steps: {value:{rng.choice([',', 'f', 'e', ',.5f'])}}."
        assert score(text, f"{value:f}", metric="number", extract="last_number") == 1
        assert score(text, f"{value + 1:f}", metric="number", extract="last_number") == 0


@pytest.mark.quick
@pytest.mark.parametrize("text", ["", "none", "2 or 3", r"2\pi", "2^2", "2/0", "2" * 9000])
def test_a_text_without_a_single_value_matches_no_number(text):
    assert score(text, 2, metric="number") == 0
    assert score("It is 2 m.", [7, 2.0], metric="number") == 1


@pytest.mark.quick
@pytest.mark.parametrize(
    ("extract", "text", "found"),
    [
        ("boxed", r"\boxed{1} or \boxed{\frac{a}{\{b\}}}.", r"\frac{a}{\{b\}}"),
        ("boxed", r"$\boxed 5$", "5"),
        ("boxed", r"\boxed{1}, no: \boxed{\frac{1", None),
        ("boxed", r"\boxed{ }", None),
        ("last_number", r"1, so \boxed{2\sqrt{3}}", None),
        ("last_number", "1, so 2^{10}", None),
        ("choice", " b.", "B"),
        ("choice", "The correct answer is A rather than B.", "A"),
        ("choice", "The answer is A despite C.", "A"),
        ("choice", "Option A matches. B does not.", None),
        ("choice", "A) is too small, so it must be C", "C"),
        ("choice", "The answer is 5 °C", None),
        ("choice", "Answer: c", "C"),
        ("choice", "Answer: a dog", None),
        ("choice", "b) Paris", "B"),
        ("choice", "**(C)** Paris, unlike A", "C"),
        ("choice", "A is tempting. The answer is: **D**", "D"),
        ("choice", "The answer is B. No, the correct option is (c).", "C"),
        ("choice", r"\boxed{\text{E}}", "E"),
        ("choice", "A dog barks, so I pick B", "B"),
        ("choice", "It is not A but C", "C"),
        ("choice", "Answer: A because it is", "A"),
        ("choice", "The answer is B or C", None),
        ("choice", "A. red\nB. blue", None),
        ("choice", "Answer: I think the U.S.", None),
        ({"regex": r"#### (\d+)"}, "#### 1\n#### 23 x", "23"),
        ({"regex": r"=(\d)|(yes)"}, "=1 yes", "yes"),
        ({"regex": "[a-c]+"}, "ab cc", "cc"),
        ({"regex": "x"}, "y", None),
    ],
)
def test_extractors(extract, text, found):
    assert find_extractor(extract)(text) == found


@pytest.mark.quick
@pytest.mark.parametrize("unit", ["1", "1,", "1 ", " ", "\n", "(", "*", "{", "\\boxed", "answer: "])
def test_an_output_that_loops_is_read_to_its_end(unit):
    text = unit * 20_000 + "\nThe answer is C, or \\boxed{7}"
    assert [extract(text) for extract in EXTRACTORS.values()] == ["7", "7", "C"]


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        (r"So it is $\boxed{0.5}$.", r"\frac{1}{2}", "5"),
        (r"\sqrt{12}", r"2\sqrt{3}", "2"),
        (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", "x^2+1"),
        (r"\boxed{(3, \pi/2)}", r"\left( 3, \frac{\pi}{2} \right)", r"(\pi/2, 3)"),
        ("After 3 steps, the answer is 12.", r"Add them: $\boxed{12}$.", "3"),
        (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", r"\text{Carla}"),
        (r"\boxed{x^2 - 2xy - 1}", "x^2-2xy-1", "1"),
        (r"\boxed{ab - 1}", "ab - 1", "cd - 1"),
        (r"\boxed{1}", "$1$", "2xy - 1"),
        (r"\boxed{Amy}", "Amy", "May"),
        (r"\boxed{52_8}", "52_{8}", "52_9"),
        (r"\boxed{90}", r"90^\circ", "9"),
    ],
)
def test_math(text, right, wrong):
    assert [score(text, reference, metric="math") for reference in (right, wrong)] == [1, 0]


def test_math_works_outside_the_main_thread():
    with ThreadPoolExecutor() as threads:
        assert threads.submit(score, r"\frac{6}{8}", "0.75", metric="math").result() == 1


@pytest.mark.parametrize(
    ("metric", "same", "other"),
    [
        ("number", ["1,000", "$1000.0", "1e3", "2000/2"], "100"),
        ("math", ["0.5", r"\frac12", r"\dfrac{1}{2}"], "0.51"),
        ("choice", ["b", "(B)"], "C"),
        ("exact_match", ["Paris.", " paris"], "Rome"),
    ],
)
def test_equal_answers_vote_together(metric, same, other):
    votes = set(map(METRICS[metric].canonical, same))
    assert len(votes) == 1
    assert METRICS[metric].canonical(other) not in votes


@pytest.mark.quick
@pytest.mark.parametrize(
    ("reference", "settings", "message"),
    [
        ("2 + 2 = 4", {"metric": "number"}, "no single answer .* task.reference_extract"),
        *((text, {"metric": "number"}, "no single") for text in ("1,5", "(4)", "4-", "#DIV/0!")),
        *((text, {"metric": "number"}, "no single") for text in ("1½", "$5M", r"\frac{x}{2}")),
        ("Vitamin C", {"metric": "choice"}, "task.choices_field"),
        ("2", {"metric": "choice"}, "task.choices_field"),
        ("4", {"metric": "f1", "reference_extract": "boxed"}, "finds nothing in the reference"),
        ("4", {"metric": "numbr"}, "did you mean 'number'"),
        ("4", {"metric": "f1", "extract": {"regex": "("}}, "not a valid regex"),
        ([], {"metric": "f1"}, "needs a reference"),
    ],
)
def test_what_cannot_be_scored_is_refused(reference, settings, message):
    with pytest.raises(ValueError, match=message):
        score("4", reference, **settings)
