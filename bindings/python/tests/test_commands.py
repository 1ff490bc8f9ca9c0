"""Compiling, checking, simulating, explaining and synthesising."""

import html
import json
import pickle
import subprocess
import sys

import pytest

import hocket

WRONG = """algorithm partial: allreduce {
    output[all] = reduce(input[1..])
}"""


def command(*words):
    output = subprocess.check_output([sys.executable, "-m", "hocket", *words, "--json"])
    return json.loads(output)


def test_results_are_those_of_the_command_and_have_the_declared_fields():
    check = hocket.check("allreduce_ring", ranks=6, nodes=2, pipeline=True)
    assert check == command("check", "allreduce_ring", "--ranks=6", "--nodes=2", "--pipeline=true")
    call = hocket.simulate("allgather", "1MiB", topology="dgx-h100:2", in_place=True)
    assert call == command("sim", "allgather", "--size=1MiB", "--topology=dgx-h100:2", "--in-place")
    explanation = hocket.explain("allreduce", size=2**20)
    assert explanation == command("explain", "allreduce")
    synthesis = hocket.synthesise("allgather", "ring:4")
    for result, declared in [
        (check, hocket.Check),
        (call, hocket.Simulation),
        (explanation, hocket.Explanation),
        (explanation["chosen"], hocket.Candidate),
        (synthesis, hocket.Synthesis),
    ]:
        assert set(declared.__annotations__) <= set(result)


def test_a_list_of_sizes_gives_a_list():
    assert [call["bytes"] for call in hocket.simulate("allreduce_ring", [64])] == [64]
    assert [call["bytes"] for call in hocket.simulate("allreduce_ring", [64, "1KiB"])] == [64, 1024]


def test_errors_keep_their_carets():
    with pytest.raises(hocket.AlgorithmError, match="lacks rank 0's input") as wrong:
        hocket.check(hocket.parse(WRONG, "mine.coll"))
    assert "mine.coll:2:5" in str(wrong.value) and "^^^^" in str(wrong.value)
    with pytest.raises(hocket.UsageError, match=r"(?s)did not expect.*\^"):
        hocket.parse("algorithm a: allreduce { let = }")
    with pytest.raises(ValueError, match="--rnaks"):
        hocket.check("allreduce_ring", rnaks=4)
    with pytest.raises(hocket.UsageError, match="no algorithm named `--help`"):
        hocket.check("--help")


def test_an_algorithm_is_a_value(checkout):
    grid = hocket.load(checkout / "examples/grid.coll")
    wide = grid.set(width=4)
    assert (grid.name, grid.collective) == ("grid", "allreduce")
    assert wide != grid and wide == grid.set(width=4)
    assert hocket.check(wide, ranks=8)["moves"] != hocket.check(grid, ranks=8)["moves"]
    assert hocket.load("allgather_ring").transposed().collective == "reduce_scatter"
    script = (
        "import hocket, pickle, sys\n"
        "print(hocket.check(pickle.load(sys.stdin.buffer))['algorithm'])"
    )
    other = subprocess.check_output(
        [sys.executable, "-c", script], input=pickle.dumps(wide.transposed())
    )
    assert other == b"grid_transposed\n"


def test_compiled_and_synthesised_algorithms_can_be_used(tmp_path):
    assert ".entry" in hocket.compile("allreduce_direct", emit="ptx")
    (tmp_path / "ring.ron").write_text(hocket.compile("allreduce_ring", ranks=3))
    assert hocket.check(hocket.load("ring.ron"))["ranks"] == 3
    shift = hocket.parse(
        "collective shift: input[1] -> output[1] { output[rotate(all, 2)] = input }"
    )
    found = hocket.synthesise(shift, "ring:5")
    assert hocket.check(found["algorithm"], topology="ring:5")["collective"] == "shift"
    own = hocket.parse("algorithm own: allreduce { output = reduce(input) }")
    assert "own" in {
        row["algorithm"] for row in hocket.explain("allreduce", with_=[own])["candidates"]
    }


def test_a_report_shows_in_a_notebook(tmp_path):
    report = hocket.report("allreduce_ring")
    frame = report._repr_html_()
    assert report.error is None and frame.count("<") == 2
    assert html.unescape(frame.split('srcdoc="')[1].split('"')[0]) == report.html
    report.save("page.html")
    assert (tmp_path / "page.html").read_text() == report.html
    assert "lacks rank 0's input" in hocket.report(hocket.parse(WRONG)).error
