"""The report and the page of `compare`, in a real browser without a network."""

import random

import pytest
from playwright.sync_api import expect

from scripts.browser import find_browser, headless_browser
from tests.support.stored_runs import sample, store_run

MARKUP = "\n</script><script>document.title='ran'</script><img src=x.png><!-- &amp; '\" 好😀"
WAIT_MS = 60_000

expect.set_options(timeout=WAIT_MS)


@pytest.fixture(scope="module")
def browser():
    if not (program := find_browser()):
        pytest.skip("needs chromium or google-chrome on the PATH")
    with headless_browser(program) as browser:
        yield browser


@pytest.fixture
def open_page(browser):
    """Any page that it opens must load no other file, and raise no error."""
    contexts = []
    problems = []

    def open_page(path, scripts=True):
        contexts.append(browser.new_context(offline=True, java_script_enabled=scripts))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda r: r.url == path.as_uri() or problems.append(r.url))
        page.goto(path.as_uri(), timeout=WAIT_MS)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert problems == []


def titles(page):
    expect(page.locator("#entries")).to_have_attribute("aria-busy", "false")
    return page.locator(".sample bdi").all_text_contents()


def choose(page, tag):
    page.locator(f"button[data-tag='{tag}']").click()
    return titles(page)


def texts_of(entry):
    """Opens what is folded, and returns every text by its label."""
    assert entry.locator("details pre").count() == 0
    for details in entry.locator("details").all():
        details.locator("summary").click()
        details.locator("pre").wait_for()
    labels = entry.locator(".note, summary").all_text_contents()
    return dict(zip(labels, entry.locator("pre").all_text_contents(), strict=True))


def test_each_filter_shows_its_samples(open_page, tmp_path):
    kinds = {
        "wrong": {"score": 0.5},
        "capped": {"finish_reason": "length"},
        "looped": {"looping": True},
        "empty": {"prediction": " "},
        "no answer": {"extracted": None},
        "unfinished thought": {"reasoning": "hm", "reasoning_tokens": 1, "reasoning_ended": False},
        "scorer failed": {"score_error": "it hung"},
    }
    samples = [sample("right", score=1), *(sample(tag, **x) for tag, x in kinds.items())]
    page = open_page(store_run(tmp_path / "run", samples) / "report.html")
    assert titles(page) == ["right", *kinds]
    buttons = page.locator("button[data-tag]").all_text_contents()
    assert buttons == ["all 8", *(f"{tag} 1" for tag in kinds)]
    for tag in kinds:
        assert choose(page, tag) == [tag]
    assert texts_of(page.locator(".sample"))["Scorer"] == "it hung"


def test_pages_and_searches_reach_every_sample_across_blocks(open_page, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxinfer.experiments.pages.listing.BLOCK_CHARACTERS", 2000)
    rng = random.Random(0)
    samples = [
        sample(n, score=rng.choice([0, 1]), prediction=rng.choice(["Apple", "Pear"]))
        for n in range(260)
    ]
    page = open_page(store_run(tmp_path / "run", samples) / "report.html")
    assert page.locator("script[data-size]").count() > 10

    def all_pages():
        found = titles(page)
        while page.locator("#next").is_enabled() and len(found) <= len(samples):
            page.locator("#next").click()
            assert titles(page)
            found += titles(page)
        return list(map(int, found))

    assert all_pages() == list(range(260))
    page.locator("#previous").click()
    assert titles(page)[0] == "200"
    wrong = [x for x in samples if not x["score"]]
    choose(page, "wrong")
    assert all_pages() == [x["id"] for x in wrong]
    page.locator("#search").press_sequentially("PEAR")
    assert all_pages() == [x["id"] for x in wrong if x["prediction"] == "Pear"]
    page.locator("#search").fill("")
    choose(page, "")
    page.locator("#page").fill("99")
    page.locator("#page").press("Enter")
    assert titles(page) == [str(n) for n in range(250, 260)]
    page.locator("#search").fill("no such text")
    assert titles(page) == []


def test_every_text_is_whole_and_stays_text(open_page, tmp_path):
    long_prompt = "word " * 2000 + MARKUP
    fields = ("prediction", "extracted", "reasoning", "score_error")
    odd = sample(MARKUP, ground_truth=[MARKUP], groups={MARKUP: MARKUP}, choice_logprobs=[-1, -2.5])
    odd |= {name: name + MARKUP for name in fields}
    prompts = ["of another part", {"id": MARKUP, "prompt": long_prompt}, "not shown"]
    samples = [odd, sample(2, prompt="as it was kept", prediction="\ud800")]
    report = store_run(tmp_path / "run", samples, prompts) / "report.html"
    page = open_page(report)
    assert titles(page) == [MARKUP, "2"]
    assert texts_of(page.locator(".sample").first) == {
        "Scorer": "score_error" + MARKUP,
        "Extracted": "extracted" + MARKUP,
        "Reference": MARKUP,
        "Output": "prediction" + MARKUP,
        "Prompt": long_prompt,
        "Columns": f"{MARKUP}: {MARKUP}",
        "Log-likelihoods of the choices": "A: -1.000\nB: -2.500",
        "Thought": "reasoning" + MARKUP,
    }
    assert texts_of(page.locator(".sample").last)["Prompt"] == "as it was kept"
    extracted, reference = (page.locator(".sample pre").nth(n).bounding_box() for n in (1, 2))
    assert extracted["y"] == reference["y"]

    without_scripts = open_page(report, scripts=False)
    assert "prediction" + MARKUP in without_scripts.locator("pre").all_text_contents()
    for each in (page, without_scripts):
        assert each.title().startswith("generate: ")
        assert each.locator("img").count() == 0


def test_the_page_of_a_comparison_lists_the_rows_that_flipped(open_page, jaxinfer, tmp_path):
    for name, answers in {"a": "778", "b": "787", "c": "888"}.items():
        samples = [
            sample(n, score=int(x == "7"), extracted=x, ground_truth=["7"], prediction=x + MARKUP)
            for n, x in enumerate(answers)
        ]
        store_run(tmp_path / name, samples, ["first", "second", "third"], stop=[name + MARKUP])
    (tmp_path / "c/report.html").unlink()
    assert jaxinfer("compare", "a", "b", "c", "--output", "page.html")[0] == 0
    page = open_page(tmp_path / "page.html")
    scores = page.locator("tr", has=page.get_by_text("score", exact=True)).all_inner_texts()
    assert [row.split()[4] for row in scores] == ["+0.000", "-0.667"]
    assert choose(page, "lower in C") == ["0", "1"]
    assert choose(page, "higher in C") == []
    assert choose(page, "higher in B") == ["2"]
    assert texts_of(page.locator(".sample")) == {
        "Reference": "7",
        "Extracted in A": "8",
        "Extracted in B": "7",
        "Output in A": "8" + MARKUP,
        "Output in B": "7" + MARKUP,
        "Prompt": "third",
    }
    assert page.locator("img").count() == 0
