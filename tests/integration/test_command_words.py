"""What the commands say of recordings and of slips, without tracing anything."""

from tests import sample_run as run
from tests.support import leaktop
from tracer.model import Target
from tracer.store.writer import Writer


def record(path, **changes):
    Writer(path).close(run.snapshot(ended="stopped", **changes))
    return path


def test_a_diff_shortens_a_long_command_line(tmp_path):
    path = record(tmp_path / "run", target=Target(1, "/opt/bin/java " + "-Dx=y " * 500))
    first = leaktop("diff", path, path).stdout.splitlines()[0].removeprefix(f"OLD  {path}: ")
    assert first.startswith("java -Dx=y") and first.endswith("..., 60 s") and len(first) < 70


def test_the_page_of_a_diff_leaves_out_what_is_suppressed_and_says_so(tmp_path):
    path = record(tmp_path / "run")
    assert "1 leak (" in leaktop("diff", path, path, "--format", "html").stdout
    (rules := tmp_path / "rules").write_text("leak:Digest::load\n")
    page = leaktop("diff", path, path, "--format", "html", "--suppressions", rules).stdout
    assert "1 leak (" not in page and "leak:Digest::load: 2 sites" in page


def test_a_mistyped_command_is_recognised(root):
    assert "did you mean `leaktop doctor`?" in leaktop("docter").stderr
    assert "did you mean" not in leaktop("top", "docter").stderr


def test_the_list_of_commands_is_not_cut_short():
    assert "..." not in leaktop("--help").stdout.partition("Commands:")[2]
