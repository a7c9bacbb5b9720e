"""The `generate` task's metrics: a wrong answer gets no credit, and a right one keeps it."""

import itertools
from decimal import Decimal

import pytest

from jaxinfer.experiments.tasks import infinitebench, make_task
from jaxinfer.scoring import matching
from jaxinfer.tasks import Row

METRICS = {name: getattr(matching, name) for name in ("exact_match", "substring", "f1")}

pytestmark = pytest.mark.quick

MINUS = "\N{MINUS SIGN}"
FULL_WIDTH_42 = "\uff14\uff12"
# An output and a reference.
WRONG = [
    ("1600", "160"),
    ("160,000", "160"),
    ("1,160", "160"),
    ("It is -5.", "5"),
    (f"{MINUS}5", "5"),
    ("minus 5", "5"),
    ("-$5", "$5"),
    ("-5 degrees", "5 degrees"),
    ("\N{NON-BREAKING HYPHEN}5", "5"),
    ("-(5)", "5"),
    ("-x", "x"),
    ("y = -π", "π"),
    (r"-\pi", r"\pi"),
    (r"-\frac{1}{2}", r"\frac{1}{2}"),
    (r"\frac{2}{1}", r"\frac{1}{2}"),
    (r"\frac{1}{2}", "2"),
    ("The answer is C. It costs a $5 fee", "A"),
    ("C, a (rare) case", "A"),
    ("5 million", "5"),
    ("5 billion", "5 million"),
    ("10 000", "10"),
    (r"\sqrt{2}", "2"),
    ("A-", "A"),
    ("Python 3.1", "Python 3.10"),
    ("Python 3.10", "Python 3.1"),
    ("July 5, 1776", "July 4, 1776"),
    ("2.5", "25"),
    ("2.5kg", "25kg"),
    (".5", "5"),
    ("1/2", "2"),
    ("1/2", "12"),
    ("3:30", "30"),
    ("10-20", "20"),
    ("1e-5", "5"),
    ("10²", "102"),
    ("1.10.2", "1.1.2"),
    ("007", "7"),
    ("1,5", "15"),
    ("I do not know", "no"),
    ("I have no idea", "no"),
    ("The answer is C", "A"),
    ("It is a dog, so C", "A"),
    ("A good guess is C", "A"),
    ("C, the U.S.A.", "A"),
    ("I think C", "I"),
    ("I'd say C", "D"),
    ("C++", "C"),
    ("incorrect", "correct"),
    ("non-toxic", "toxic"),
    ("twenty-one", "one"),
    ("I can't", "can"),
    ("That is not true", "true"),
    ("It isn't a **cat**", "cat"),
    ("कमला", "कमल"),
    ("答案是1600。", "160"),
    ("答案是-5", "5"),
    ("十三", "三"),
    ("5万", "5"),
    ("不对", "对"),
    ("不是猫", "猫"),
    ("<", ">"),
    ("", "A"),
    ("", "."),
]
SAME = [
    (' "PARIS." ', "paris"),
    ("1,000", "1000"),
    ("1{,}234{,}567.50", "1234567.5"),
    ("$1,000", "$1000.00"),
    ("4", "4.0"),
    (".5", "0.5"),
    ("+5", "5"),
    ("Apple Inc", "Apple Inc."),
    ("2.50 m", "2.5 m"),
    (r"\dfrac{1}{2}", "1/2"),
    (f"{MINUS}5", "-5"),
    (FULL_WIDTH_42, "42"),
    ("A", "a"),
    ("**No.**", "no"),
    ("not true", "Not true"),
    ("北京。", "北京"),
    ("?", "?"),
]
WITHIN = [
    ("It is New\nYork, I think", "new york"),
    ("It costs $1,600.", "1600"),
    ("x=-5, so", "-5"),
    ("- 5\n- apples", "5"),
    (r"\boxed{160}", "160"),
    ("The answer is A", "A"),
    ("I pick A over the rest", "A"),
    ("A is right", "A"),
    ("(a) Paris", "A"),
    ("No, it is not", "no"),
    ("No it is not", "no"),
    ("No she didn't.", "no"),
    ("A would be best", "A"),
    ("The capital is Paris", "Paris."),
    ("It is in the U.S. now", "U.S."),
    ("No there is not", "no"),
    ("10 minus 3", "3"),
    ("Not Rome but Paris", "Paris"),
    ("It is Paris's", "Paris"),
    ("It was a cat", "a cat"),
    ("答案是北京市。", "北京"),
    ("答案是160个", "160"),
    ("서울입니다", "서울"),
]


@pytest.mark.parametrize(("text", "reference"), WRONG)
def test_a_wrong_answer_gets_no_credit(text, reference):
    assert [score(text, [reference]) for score in METRICS.values()] == [0, 0, 0]


@pytest.mark.parametrize(("text", "reference"), SAME)
def test_another_spelling_gets_full_credit(text, reference):
    assert [score(text, ["Rome", reference]) for score in METRICS.values()] == [1, 1, 1]


@pytest.mark.parametrize(("text", "reference"), WITHIN)
def test_an_answer_is_found_in_a_sentence(text, reference):
    assert METRICS["exact_match"](text, [reference]) == 0
    assert METRICS["substring"](text, [reference]) == 1
    assert METRICS["f1"](text, [reference]) > 0


def test_numbers_match_when_their_values_are_equal():
    values = [sign * Decimal(15).scaleb(power) for sign in (1, -1) for power in range(-3, 6)]
    spelt = [(value, format(value, form)) for value in values for form in ("f", ",f", ",.4f")]
    for (found, text), (wanted, reference) in itertools.product(spelt, repeat=2):
        assert {score(f"{text}.", [reference]) for score in METRICS.values()} == {found == wanted}


@pytest.mark.parametrize(
    ("text", "reference", "score"),
    [
        ("the cat sat", "a cat", 2 / 3),
        ("the U.S., well-known", "US wellknown", 1),
        ("vitamin", "Vitamin A", 2 / 3),
        ("July", "July 4", 2 / 3),
        ("红楼", "红楼梦", 0.8),
    ],
)
def test_f1_gives_part_of_the_credit(text, reference, score):
    assert METRICS["f1"](text, [reference]) == pytest.approx(score)


def test_benchmarks_keep_their_official_scorers():
    assert make_task({"name": "ruler", "subset": "vt"}).score(Row(0, None, ["160"]), "1600") == 1
    assert infinitebench.SUBSETS["longbook_qa_eng"].score("2.5", ["25"]) == 1
