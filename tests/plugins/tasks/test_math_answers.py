import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from arctic_plugins.tasks import math_process, score
from arctic_plugins.tasks.math_answers import is_maths


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("3 + 4 = 7.", "7", "4"),
        ("7, or rather 8", "8", "7"),
        ("17", "17", "7"),
        ("007", "7", "0"),
        ("$1,200.00", "1200", "200"),
        ("It is -3", "-3", "3"),
        ("10-3", "3", "-3"),
        ("1,2,3", "3", "1.2"),
        ("It is **18**.", "18", "8"),
        ("From $5 to $10.", "10", "5"),
        ("She makes 9 * $2 = $<<9*2=18>>18 a day", "18", "2"),
        (
            "12345678901234567890123456789012",
            "12345678901234567890123456789012",
            "1234567890123456789012345678901e1",
        ),
        # Signs and separators
        (".5", "0.5", "5"),
        ("-.5", "-0.5", "0.5"),
        ("It costs $.50 each.", ".5", "50"),
        ("Well...5", "5", "0.5"),
        ("\u22125", "-5", "5"),
        ("-$5", "-5", "5"),
        ("$-5", "-$5", "$5"),
        (r"-\$5", "-5", "5"),
        ("-€5", "-5", "5"),
        (r"$\boxed{70{,}500}$", "70500", "500"),
        (r"$\boxed{70,\!500}$", "70,500", "500"),
        (r"$\boxed{70\,500}$", "70500", "570"),
        (r"It is \(70{,}500\).", "70500", "70"),
        ("It is 70\u202f500 now", "70500", "500"),
        ("It is 70 500 now", "70500", "500"),
        ("Rs 12,34,567", "1234567", "567"),
        ("Es sind 3,5 kg", "3.5", "5"),
        ("1.234,56 €", "1234.56", "56"),
        ("1e-05", "0.00001", "-5"),
        (r"So $1.5 \times 10^{3}$", "1500", "3"),
        ("1.5 \xd7 10⁻³ m", "0.0015", "3"),
        ("0.0000001", "1e-7", "0"),
        # Fractions and percentages
        ("1/2", "0.5", "2"),
        ("0.5", "1/2", "1/3"),
        ("-1/2", "-0.5", "0.5"),
        (r"\frac{1}{2}", "1/2", "2"),
        (r"It is $-\dfrac{2}{4}$.", "-1/2", "1/2"),
        (r"\boxed{\frac12}", "0.5", "12"),
        ("2 1/2 cups", "2.5", "1/2"),
        ("2½ cups", "5/2", "2"),
        (r"\boxed{-2\frac{1}{2}}", "-2.5", "-1.5"),
        ("0.333333", "1/3", "0.33"),
        ("33.333333%", "1/3", "1/30"),
        ("2/3", "0.666667", "0.6667"),
        ("1/10000000", "0.0000001", "0.0000002"),
        ("50%", "50", "5000"),
        ("50 percent", "0.5", "0.5%"),
        (r"\boxed{12.5\%}", "12.5", "1250%"),
        (r"\boxed{50\%}", "1/2", "1/200"),
        ("0.5", "50%", "50"),
        ("1/2", "50%", "2%"),
        # Units and powers
        (r"\boxed{20} \text{ m}^2", "20", "2"),
        (r"\boxed{20 \text{ m}^2}", "20", "2"),
        ("The area is 20 m^2.", "20", "2"),
        ("The area is 20 cm².", "20", "2"),
        (r"\boxed{18 dollars}", "18", "1"),
        (r"\boxed{\textbf{18}}", "18", "1"),
        (r"\[ \text{Total} = 3 \times \$6 = \$18 \text{ a day} \]", "18", "6"),
        (r"\boxed{90^\circ}", "90", "0"),
        ("It is 2^3.", "8", "3"),
        (r"It is $\sqrt{2}$.", r"2^{1/2}", "2"),
        ("It is 2√2.", r"\sqrt{8}", "2"),
        (r"\boxed{2\pi}", r"\pi \cdot 2", "2"),
        (r"\boxed{2x}", "x+x", "2"),
        # Marked answers
        (r"\boxed{18}, which took 3 steps", "18", "3"),
        (r"\boxed{17}? No: \boxed{18}", "18", "17"),
        (r"\boxed{18}. The final answer is 3. I hope so.", "18", "3"),
        (r"\boxed{18} is in \boxed{} and not \boxed{3", "18", "3"),
        (r"\boxed{x = 5} after 2 tries", "5", "2"),
        ("#### 18\nThat took 3 steps.", "18", "3"),
        ("The answer is 3. ####18 (checked 2 times)", "18", "2"),
        ("#### -$1,800 in 2 days", "-1800", "2"),
        ("#### 18. That took 3 steps.", "18", "3"),
        ("#### Answer: 18 eggs\nin 2 boxes", "18", "2"),
        ("\\boxed{17}\n#### 18", "18", "17"),
        ("#### \\frac{1}{2}\n3", "0.5", "3"),
        ("#### Step 2: add\nWe get 18.", "18", "2"),
        ("#### 2. Add them\nWe get 18.", "18", "2"),
        ("#### 2. **Add them**\nWe get 18.", "18", "2"),
        ("\\boxed{18}\n#### Check\n3 + 4 = 7", "18", "7"),
        # Answers that are not numbers
        (r"\boxed{(x+1)^2}", "x^2+2x+1", "x^2+1"),
        ("x^2 + 1", "1+x^2", "x^2"),
        (r"So \(\left(1, 2\right]\).", "(1,2]", "(1,2)"),
        (r"\boxed{\{2, 1\}}", r"\{1,2\}", r"\{1,3\}"),
        (r"\boxed{5 or 6}", "6, 5", "5"),
        (r"\boxed{\text{even}}", r"\text{even}", r"\text{odd}"),
        (
            r"\boxed{\begin{pmatrix} 1 \\ 0.5 \end{pmatrix}}",
            r"\begin{pmatrix}1\\\frac12\end{pmatrix}",
            r"\begin{pmatrix}1\\2\end{pmatrix}",
        ),
        ("18", "9 * 2 = 18\n#### 18", r"It is \boxed{9}, not 18"),
    ],
)
def test_a_reply_earns_its_own_answer_and_no_other(reply, right, wrong):
    assert (score(reply, right), score(reply, wrong)) == (1, 0)
    assert is_maths(right) or "####" in right


@pytest.mark.parametrize(
    "reply", ["", "no idea", r"\boxed{3 + 4}", "$3+4$", r"\boxed{7 or 8}", "#### 7 or 8", "7/0"]
)
def test_no_answer_a_sum_that_is_left_undone_and_a_hedge_earn_nothing(reply):
    assert score(reply, "7") == 0


@pytest.mark.parametrize(
    "answer",
    [
        "Paris",
        "no",
        "A",
        "3 March",
        "2023-01-05",
        "3:45",
        "1,5",
        "1.2.3",
        "Paris (France)",
        "n/a",
        "(3.25)",
        "5kg",
        "10am",
        "",
    ],
)
def test_words_dates_and_times_are_not_maths(answer):
    assert not is_maths(answer)


def test_replies_that_would_never_finish_score_0_on_threads_and_spoil_no_other(caplog):
    endless = [
        r"\boxed{9^{9^{9^9}}}",
        r"\boxed{" + "(" * 200 + "2" + ")" * 200 + "}",
        r"\boxed{" + "{" * 10**6 + "1",
        r"\boxed{" * 10**5,
        "0" * 10**6 + "1",
        "2 " * 10**6,
        "#" * 10**6,
        "$2" * 10**5,
        r"\(" * 10**5,
        "1e999999999",
        "\\boxed{\ud800\0}",
    ]
    replies = [each for reply in endless for each in (reply, rf"\boxed{{\sqrt{{1^{{{len(reply)}}}}}}}")]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(score, replies, ["1"] * len(replies))) == [0, 1] * len(endless)
    assert "Such a reply scores 0" in caplog.text


def test_any_jumble_of_maths_gets_a_score():
    pieces = [*"0123456789.,-+/^{}()$% \n=ex\\½²", r"\boxed{", "####", r"\frac", r"\text{", r"\(", r"\)"]
    draw = random.Random(0)
    replies = ["".join(draw.choices(pieces, k=draw.randrange(12))) for _ in range(300)]
    assert {score(reply, answer) for reply in replies for answer in ("1", "50%")} == {0, 1}


def test_a_checker_that_was_killed_is_started_again():
    assert score("x+x", "2x") == 1
    os.killpg(math_process._process._child.pid, signal.SIGKILL)
    assert score("y+y", "2y") == 1


def test_the_launcher_and_plain_numbers_need_no_sympy():
    code = """
import sys
from arctic_core.plugins import commands, frameworks
from arctic_plugins import tasks
from arctic_plugins.tasks import math_process
commands(), frameworks()
print(tasks.score("#### 1,200", "1200"), "sympy" in sys.modules, math_process._process._child)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1.0 False None\n"
