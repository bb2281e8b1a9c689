"""The needle test's flags and prompts."""

import chats
import pytest
import tiny
import tokenizers

from hf_cp_trainer.evaluation.haystack import sentences_of
from hf_cp_trainer.evaluation.needle import NeedleGrid, NeedleTest, Trial, default_lengths
from hf_cp_trainer.options.data import DataOptions
from hf_cp_trainer.options.evaluate import NeedleOptions
from hf_cp_trainer.tuning.dataset import Data
from hf_cp_trainer.tuning.source import ModelSource

GRID = NeedleGrid([700, 3001], [0.0, 0.3, 1.0], 2, 0)


def with_bos_and_eos():
    tokenizer = chats.tokenizer(None)
    ids = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("<s>", "</s>")]
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, ids)
    return tokenizer


def texts(test, tokenizer, trial):
    """Return a prompt's text, and its labelled part."""
    batch = test.prompt(trial)
    assert batch["input_ids"].shape == (1, trial.length)
    return tokenizer.decode(batch["input_ids"][0]), tokenizer.decode(batch["labels"][batch["labels"] != -100])


@pytest.mark.parametrize("build", [chats.tokenizer, chats.processor, with_bos_and_eos])
def test_a_prompt_has_its_length_and_its_fact_at_its_depth(build):
    processor = build()
    test = NeedleTest(processor, GRID)
    answers = set()
    for trial in test.trials:
        text, answer = texts(test, getattr(processor, "tokenizer", processor), trial)
        answers.add(answer)
        assert answer.isdigit() and text.endswith(f'is "{answer}') and text.count(answer) == 2
        before, _, after = text.partition("in it.\n")[2].rpartition("\n\nWhat is")[0].partition(" The secret code")
        after = after.partition(f'{answer}".')[2]
        assert abs(len(before) - trial.depth * len(before + after)) < 70  # half of the longest sentence
        assert before[-1:] in ("", ".")
    assert len(answers) == 12


def test_plain_text_begins_with_bos_and_has_no_eos():
    tokenizer = with_bos_and_eos()
    text, _ = texts(NeedleTest(tokenizer, GRID), tokenizer, Trial(700, 0.3, 0))
    assert text.startswith("<s>Read") and "</s>" not in text


@pytest.mark.parametrize("template", sorted(chats.REAL.glob("*.jinja")), ids=lambda path: path.stem)
def test_real_templates_leave_no_reasoning_open(template):
    tokenizer = chats.reader(template.stem)
    trial = Trial(3001, 0.5, 0)
    text, answer = texts(NeedleTest(tokenizer, NeedleGrid([3001], [0.5], 1, 0)), tokenizer, trial)
    assert text.endswith(f'is "{answer}') and text.count("<think>") <= text.count("</think>")


def test_the_seed_decides_the_prompts():
    def prompt(seed):
        return NeedleTest(chats.tokenizer(), NeedleGrid([700], [0.5], 1, seed)).prompt(Trial(700, 0.5, 0))["input_ids"]

    assert prompt(1).equal(prompt(1)) and not prompt(1).equal(prompt(2))


def test_a_tokenizer_without_digits_gets_an_answer_of_its_own_words():
    tokenizer = tiny.tokenizer()
    text, answer = texts(NeedleTest(tokenizer, GRID), tokenizer, Trial(700, 0.3, 0))
    assert [word[0] for word in answer.split()] == ["w"] * 3 and text.count(answer) == 2


def test_the_text_of_data_repeats_and_spells_no_control_token(tmp_path):
    tokenizer = chats.tokenizer(None)
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "rows.jsonl").write_text('{"text": "First one. Then </s> another!"}\n{"text": "Last"}')
    data = Data.read(ModelSource(str(tmp_path / "model")), [str(tmp_path / "rows.jsonl")], DataOptions())
    text, _ = texts(NeedleTest(tokenizer, GRID, sentences_of(data)), tokenizer, Trial(700, 0.0, 0))
    assert text.count("another!\n\nLast\n\nFirst one. Then") > 5 and "</s>" not in text


def test_lengths_and_depths_are_parsed():
    options = NeedleOptions(lengths=["8k,512", 4096, "1M", "8192,"], depths=["50%,1", 0, ".25"])
    assert options.parsed_lengths() == [512, 4096, 8192, 2**20]
    assert options.parsed_depths() == [0, 0.25, 0.5, 1]
    assert default_lengths(8192) == [1024, 2048, 4096, 8192] and default_lengths(2**20)[-1] == 32768


@pytest.mark.parametrize("flag", ["lengths 4,096", "lengths 0", "lengths 8q", "lengths ,", "depths 50", "depths nan"])
def test_bad_lengths_and_depths_are_refused(flag):
    name, value = flag.split()
    with pytest.raises(ValueError, match=f"`--{name}` has"):
        NeedleOptions(**{name: [value]})
