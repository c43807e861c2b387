"""How settings files are read: encodings, spellings, syntax errors and limits."""

from pathlib import Path

import pytest
import yaml

from megatron_plugin import Options
from megatron_plugin.config import options, yaml_file

PLAIN = "fast_backward: true\nfp8_fc1_output: false\nloss_chunk_tokens: 2048\n"


@pytest.fixture(params=[yaml_file.LOADER, yaml.SafeLoader], ids=["libyaml", "python"])
def loader(request, monkeypatch):
    monkeypatch.setattr(yaml_file, "LOADER", request.param)


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "größe.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


SAVED = {
    "mark": PLAIN.encode("utf-8-sig"),
    "utf-16": f"\ufeff# 文字\n{PLAIN}".encode("utf-16-le"),
    "utf-16 big": f"\ufeff{PLAIN}".encode("utf-16-be"),
    "joined files": "".join(f"\ufeff{line}\n" for line in PLAIN.splitlines()),
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "no-break spaces": PLAIN.replace(" ", "\xa0"),
    "comments": f"---\n# café ✅\n{PLAIN.rstrip()}  # 文字",
    "capitals": PLAIN.upper().replace("_", "-"),
    "full width": PLAIN.replace("true", "\uff2f\uff2e"),
    "words": "fast_backward: Yes\nfp8_fc1_output: off\nloss_chunk_tokens: 2_048",
    "digits": "fast_backward: 1\nfp8_fc1_output: 0\nloss_chunk_tokens: '2048'",
    "json": '{"fast_backward": true, "loss_chunk_tokens": 2048}',
    "empty mappings": f"{PLAIN}statistics: {{}}\ndumps: {{}}\ninterventions: {{}}",
    "empty sections": f"{PLAIN}statistics:\ndumps: []\ninterventions: null\nstatistics_folder:",
    "merge": "<<: {fast_backward: on, loss_chunk_tokens: 1}\nloss_chunk_tokens: 2048",
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it(loader, file, content):
    assert options.read(file(content)) == Options(fast_backward=True, loss_chunk_tokens=2048)


@pytest.mark.parametrize("content", ["", "\ufeff", "# nothing yet\n", "---\n"])
def test_an_empty_file_sets_nothing(loader, file, content):
    assert options.read(file(content)) == Options()


def test_a_path_starts_at_the_file_or_at_home(file, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = file("statistics_folder: Läufe/Run 1\ntp_comm_overlap_cfg: ~/a/overlap.yaml")
    found = options.read(Path("~", path.name))
    assert found.statistics_folder == tmp_path / "Läufe" / "Run 1"
    assert found.tp_comm_overlap_cfg == tmp_path / "a" / "overlap.yaml"


MISTAKES = [
    ("\nfast_backwards: true", "line 2: .*did you mean 'fast_backward'"),
    ("fast_backward: maybe", "line 1: fast_backward is 'maybe'; set it to true or false"),
    ("fast_backward:", "line 1: .*true or false"),
    ("fast_backward: " + "x" * 9999, "line 1: fast_backward is 'x{200}'; set"),
    ("fast_backward: no\nFAST_BACKWARD: yes", "line 2: fast_backward is set twice"),
    ("- fast_backward", "line 1: write 'option: value' lines"),
    ("overlap_timeout_seconds: 0", "line 1: .*1 or more"),
    ("loss_chunk_tokens: [1]", "line 1: .*a list or mapping"),
    ("loss_chunk_tokens: 2,048", "line 1: .*in plain digits"),
    ("loss_chunk_tokens: 010", "line 1: .*in plain digits"),
    ("statistics_folder: $SCRATCH/run", "line 1: .*write the path out"),
    ("statistics_folder: ~no-such-user/run", "line 1: .*write the path out"),
    ("statistics_folder: off", "line 1: .*set it to a path"),
    ("statistics:\n- types: !fc1", "line 2: the tag !fc1 means nothing"),
    ("fast_backward: on\n---\nfast_backward: off", "line 2: a second document"),
    ("statistics:\n\t- every: 2", "line 2: this is not valid YAML.*spaces, not tabs"),
    ("```yaml\nfast_backward: on\n```", "line 1: .*code fence"),
    ("statistics:\n- layers: *fc1", "line 2: .*Put quotes around"),
    ("statistics: [\n\n{every: 2}\ndumps:", "line 4: .*flow sequence in line 1"),
    (b"\r\n\r\n# caf\xe9", "line 3: this is not UTF-8"),
    ("a:\nb".encode("utf-16")[:-1], "line 2: this is not UTF-16"),
    (PLAIN.encode("utf-16-le"), "line 1: .*control character.*UTF-8"),
    ("# é\n\x1b[0m", r"line 2: .*control character '\\x1b'"),
]


@pytest.mark.parametrize(("content", "message"), MISTAKES, ids=[one[1] for one in MISTAKES])
def test_a_mistake_gets_the_file_line_and_cause(loader, file, content, message):
    with pytest.raises(ValueError, match=rf"größe\.yaml, {message}"):
        options.read(file(content))


@pytest.mark.parametrize(
    ("name", "value", "cure"),
    [
        ("fast_forward", "no", "true or false"),
        ("fast_forward", 1, "true or false"),
        ("loss_chunk_tokens", -1, "a whole number, 0 or more"),
        ("loss_chunk_tokens", True, "a whole number, 0 or more"),
        ("offload_pinned_gib", "8", "a whole number, 0 or more"),
        ("overlap_timeout_seconds", 0, "a whole number, 1 or more"),
        ("statistics_folder", 3, "a file's path"),
        ("dumps", "all", "a list of rules"),
    ],
)
def test_a_bad_value_in_python_is_named(name, value, cure):
    with pytest.raises(ValueError, match=f"the option {name} is {value!r}; set it to {cure}"):
        Options(**{name: value})


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"TE_BACKEND_CONFIG names .*absent: No such file"):
        options.read(tmp_path / "absent")
    with pytest.raises(ValueError, match="Is a directory"):
        options.read(tmp_path)


def chain(link, count):
    """Anchors, each of which holds the one before it where `link` has an @."""
    lines = (f"- &a{n + 1} {link.replace('@', f'*a{n}')}" for n in range(count))
    return "\n".join(["- &a0 {x: 1}", *lines])


PAST_A_LIMIT = {
    "bytes": ("#" * (2**20 + 1), "is larger than 1 MiB"),
    "values": ("- 1\n" * 100_000, "line 100000: .*more than 100,000 values"),
    "aliases": (chain("[@, @, @, @, @, @, @, @, @, @]", 20), "line 6: .*100,000 values"),
    "merges": (chain("{<<: [@, @, @, @, @, @, @, @, @, @]}", 20), "line 6: .*100,000 values"),
    "one level": ("[" * 33 + "]" * 33, "line 1: .*more than 32 levels"),
    "brackets": ("[" * 1_000_000, "line 1: .*(32 levels|nesting depth)"),  # or libyaml's limit
    "dashes": ("- " * 500_000, "line 1: .*more than 32 levels"),
    "indents": ("".join(f"{' ' * n}a:\n" for n in range(999)), "line 33: .*more than 32 levels"),
    "levels of aliases": (chain("[@]", 5000), "line 32: .*more than 32 levels"),
    "levels of merges": (chain("{<<: @}", 5000), "line 32: .*more than 32 levels"),
    "alias loop": ("a: &loop\n- [*loop]", r"line 2: \*loop is inside its own anchor"),
    "merge loop": ("a: &loop\n  <<: *loop", r"line 2: \*loop is inside its own anchor"),
}


@pytest.mark.parametrize(("content", "message"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused(file, content, message):
    with pytest.raises(ValueError, match=message):
        yaml_file.read(file(content), "a setting")


@pytest.mark.parametrize(
    ("content", "items"),
    [
        ("#" * 2**20, 0),
        ("- 1\n" * 99_999, 99_999),
        ("[" * 32 + "]" * 32, 1),
        (chain("[@]", 30), 31),
    ],
    ids=["bytes", "values", "levels", "levels of aliases"],
)
def test_a_file_at_a_limit_is_read(file, content, items):
    assert len(yaml_file.read(file(content), "a setting").items()) == items


def test_a_rule_in_python_that_holds_itself_is_refused():
    rule = {}
    rule["stats"] = [rule]
    with pytest.raises(ValueError, match=r"statistics\[0\] holds itself"):
        Options(statistics=[rule])
