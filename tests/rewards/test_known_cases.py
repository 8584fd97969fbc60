"""Cases that other trainers' rewards are known to get wrong."""

import pytest

from rewards import correctness, incremental_format, integer, soft_format, strict_format


def shaped(reasoning, answer):
    return f"<reasoning>\n{reasoning}\n</reasoning>\n<answer>\n{answer}\n</answer>"


CASES = {
    "thousands separator": (correctness, shaped("4 boxes of 250", "1,000"), "1000", 1),
    "separator in the gold answer": (correctness, shaped("4 boxes of 250", "1000"), "1,000", 1),
    "currency sign": (correctness, shaped("9 at 2 each", "$18"), "18", 1),
    "same number, other spelling": (correctness, shaped("9 at 2 each", "18.0"), "18", 1),
    "negative": (correctness, shaped("2 - 5", "-3"), "-3", 1),
    "sign matters": (correctness, shaped("2 - 5", "3"), "-3", 0),
    "the right number is only in the reasoning": (correctness, shaped("9*2=18 pens", "20"), "18", 0),
    "two different answers": (correctness, "<answer>17</answer><answer>18</answer>", "18", 0),
    "hedged": (correctness, shaped("unsure", "17 or 18"), "18", 0),
    "one answer, stated twice": (correctness, "So \\boxed{42}. Again: \\boxed{42}", "42", 1),
    "markdown bold": (correctness, "3 bags of 7, plus 5.\nAnswer: **26**", "26", 1),
    "long text after the answer": (correctness, "#### 64\n" + "That is all there is to it. " * 25, "64", 1),
    "fraction against decimal": (correctness, "Half of it.\nA: 0.5", "1/2", 1),
    "gold is a GSM8K solution": (correctness, "The answer is 72.", "She sold 48+24 = 72 in all.\n#### 72", 1),
    "different equations": (correctness, "\\boxed{x+y-3=0}", "4x-y=0", 0),
    "must end by the deadline": (correctness, "\\boxed{7^{7^{7^{7}}}}", "5", 0),
    "empty": (correctness, "", "5", 0),
    "a negative integer": (integer, shaped("2 - 5", "-3"), "-3", 1),
    "a superscript is no integer": (integer, shaped("squared", "²"), "2", 0),
    "several lines, no final newline": (strict_format, shaped("first line\nsecond line", "4"), "4", 1),
    "text after the answer": (strict_format, shaped("sum", "4") + "\nAnything else?", "4", 0),
    "several lines, text before": (soft_format, "Sure. " + shaped("first line\nsecond line", "4"), "4", 1),
    "empty tags": (soft_format, "<reasoning></reasoning><answer></answer>", "4", 0),
    "long reasoning is not trailing text": (incremental_format, shaped("word " * 600, "4"), "4", 1),
    "nothing": (incremental_format, "no tags", "4", 0),
}


@pytest.mark.parametrize(("reward", "completion", "gold", "expected"), CASES.values(), ids=CASES)
def test_known_case(reward, completion, gold, expected):
    chat = [{"role": "assistant", "content": completion}]
    assert reward(completions=[completion, chat], answer=[gold, gold]) == [expected] * 2
