from pathlib import Path

import feedline as fl
from tests.cli.helpers import write_json_lines


def test_mode_and_ragged_options_apply(cli):
    write_json_lines("a.jsonl", {"in": {"a.b": [1, 2]}})
    write_json_lines("b.jsonl", {"in": {"a.b": [3, 4]}}, {"in": {"a.b": [5]}})
    cli.build_samples("a.jsonl")
    assert "--mode append" in cli.get_error("build", "a.jsonl", "store")
    assert "b.jsonl, line 2" in cli.get_error("build", "b.jsonl", "store", "--mode", "append")
    assert "'unknown'" in cli.get_error("build", "a.jsonl", "store", "--mode", "overwrite", "--ragged", "unknown")
    cli.build_samples("a.jsonl", "--mode", "overwrite", "--ragged", r"in.a\.b")
    result = cli.get_json("build", "b.jsonl", "store", "--mode", "append")
    assert (result["written"], result["samples"]) == (2, 3)
    assert result["fields"] == {r"in.a\.b": {"dtype": "int64", "shape": [None], "nullable": False}}


def test_format_options_schema_and_skipped_rows(cli):
    Path("a.dat").write_bytes("title\n7\t1,500\té\n8\n9\t2,000\tb\n".encode("cp1252"))
    options = ["--format", "csv", "--encoding", "cp1252", "--delimiter", r"\t", "--decimal", ",", "--skip-rows", 1]
    options += ["--column-names", "id,x,name", "--schema", "id=str"]
    assert "a.dat, line 3" in cli.get_error("build", "a.dat", "store", *options)
    stdout = cli.get_stdout("build", "a.dat", "store", *options, "--on-error", "skip")
    assert "Skipped 1 invalid row:\n  a.dat, line 3" in stdout
    assert list(fl.open("store")) == [{"id": "7", "x": 1.5, "name": "é"}, {"id": "9", "x": 2.0, "name": "b"}]
    assert "expects FIELD=TYPE" in cli.get_error("build", "a.dat", "other", "--schema", "str")
    assert "found a ftp:// URL" in cli.get_error("build", "a.dat", "ftp://127.0.0.1/x")


def test_files_that_name_splits_are_written_in_one_commit(cli):
    Path("train.csv").write_text("x\n1\n2\n")
    Path("test.csv").write_text("x\n3\n4,5\n6\n7\n")
    assert "test.csv, line 3" in cli.get_error("build", "train.csv", "test.csv", "store")
    Path("test.csv").write_text("x\n3\n")
    result = cli.get_json("build", "*.csv", "store")
    assert result["splits"] == {"train": {"written": 2, "samples": 2}, "test": {"written": 1, "samples": 1}}
    assert cli.get_json("build", "*.csv", "store", "--split", "test", "--mode", "append")["samples"] == 2
