"""Follow a page of the manual as its reader would: every example, from top to bottom, in one folder.

- `python` examples share one interpreter. One whose first line is like `# ship.py` is saved as that file.
- `sh` examples share one shell, and each command has to succeed.
- `console` examples run the lines that begin with `$ `. Each has to print the lines below it, in that order.
  It has to succeed too, unless those lines show an error or it is one that reports a finding with 1.
- The comment after a `print(...)` on its line has to be printed. In all shown lines, "..." is any text.
- An example whose first line begins with `# Not run by the tests:` goes on to say why.
"""

import re
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT, shell

EXAMPLE = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)
RUN, NOT_RUN = ("python", "sh", "console"), "# Not run by the tests: "
DONE, EXIT = "-- end of example --", "exit-code="


def examples(page):
    found = EXAMPLE.findall(page.read_text(encoding="utf-8"))
    return [(kind, text) for kind, text in found if kind in RUN and not text.startswith(NOT_RUN)]


def follow(page, folder):
    """Returns all that was printed. A server that the page starts gets a free port in place of 8000."""
    # `shell` turns this 8000 into a free port.
    return shell(f'"{sys.executable}" -u -m tests.docs.following "{ROOT / page}" 8000', folder)


def _assert_shown(shown, printed):
    unread = (" ".join(line.split()) for line in printed.splitlines())
    for line in shown:
        pattern = ".*".join(re.escape(part) for part in " ".join(line.split()).split("..."))
        assert any(re.fullmatch(pattern, found) for found in unread), f"the page shows {line!r}"


def _in_shell(bash, commands):
    print(*commands, f"echo '{DONE}'", sep="\n", file=bash.stdin, flush=True)
    printed = ""
    for line in bash.stdout:
        if line.endswith(DONE + "\n"):
            return printed + line.removesuffix(DONE + "\n")
        print(line, end="")
        printed += line
    raise AssertionError(f"one of these failed: {commands}")


def _in_console(bash, command, *shown):
    printed = _in_shell(bash, [f"code=0; {{ {command}\n}} </dev/null || code=$?; echo; echo {EXIT}$code"])
    # A server that runs in the background may write before or after that line.
    code = re.findall(rf"{EXIT}(\d+)", printed)[-1]
    _assert_shown(shown, printed)
    found_something = code == "1" and command.startswith(("fbmodel diff", "fbmodel identify"))
    shows_an_error = any(line.startswith("error:") for line in shown)
    assert (code != "0" and not found_something) == shows_an_error, f"{command} exited with {code}"


def _in_python(text, names):
    printed = []

    def recording(*values, **options):
        printed.append(" ".join(map(str, values)))
        print(*values, **options)

    names["print"] = recording
    exec(compile(text, "<example>", "exec"), names)
    _assert_shown(re.findall(r"^\s*print\(.*\) +# (.*)", text, re.M), "\n".join(printed))


def _follow_here(page, port):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    bash, names = subprocess.Popen(["bash", "-e"], text=True, **pipes), {"__name__": "__main__"}
    for kind, example in examples(page):
        lines = (text := re.sub(r"\b8000\b", port, example)).splitlines()
        if kind == "sh":
            _in_shell(bash, ["{", *lines, "} </dev/null"])
        elif kind == "console":
            for exchange in re.split(r"^\$ ", text, flags=re.M)[1:]:
                _in_console(bash, *exchange.splitlines())
        elif file := re.fullmatch(r"# (\S+\.py)", lines[0]):
            Path(file[1]).write_text(text)
        else:
            _in_python(text, names)


if __name__ == "__main__":
    _follow_here(Path(sys.argv[1]), sys.argv[2])
