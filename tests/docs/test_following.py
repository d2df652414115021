"""A page that is wrong fails its test."""

import pytest

from tests.docs.following import NOT_RUN, follow
from tests.support import program

pytestmark = pytest.mark.heavy

WRONG = {
    "an exception": ("python", "1 / 0", "ZeroDivisionError"),
    "another value": ("python", "print(1)  # 2", "the page shows '2'"),
    "values in another order": ("python", "print(1)  # 2\nprint(2)  # 1", "the page shows '1'"),
    "a failure before the last line": ("sh", "false\ntrue", "one of these failed"),
    "a part of a line": ("console", "$ echo one two\none", "the page shows 'one'"),
    "another command's line": ("console", "$ true\none\n$ echo one", "the page shows 'one'"),
    "a silent failure": ("console", "$ false", "false exited with 1"),
    "an error that succeeds": ("console", "$ echo error: no\nerror: no", "exited with 0"),
}


def page_with(folder, *examples):
    program("bash")
    (page := folder / "page.md").write_text("".join(f"```{kind}\n{text}\n```\n" for kind, text in examples))
    return page


@pytest.mark.parametrize(("kind", "text", "complaint"), WRONG.values(), ids=WRONG)
def test_a_wrong_example_fails(tmp_path, kind, text, complaint):
    with pytest.raises(AssertionError, match=complaint):
        follow(page_with(tmp_path, (kind, text)), tmp_path)


def test_right_examples_pass_and_share_their_state(tmp_path):
    page = page_with(
        tmp_path,
        ("python", "word = 'one'"),
        ("python", "print(word, 'two')  # one ..."),
        ("sh", "word=three"),
        ("sh", f"{NOT_RUN}it would fail.\nfalse"),
        ("console", "$ echo $word\nthree\n$ echo error: no; false\nerror: ..."),
    )
    assert follow(page, tmp_path).splitlines()[:2] == ["one two", "three"]
