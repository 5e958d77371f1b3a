import csv
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import lanewise as lw
from lanewise.cli.tables import Table, as_markdown, in_bands
from tests.support import lanewise

F16 = "v_mfma_f32_16x16x16_f16 -t gfx942"
BLOCKS = "v_mfma_f32_4x4x4_16b_f16 -t gfx942"


def run(line, status=0, **options):
    result = lanewise(*shlex.split(line), **options)
    assert result.exit_code == status, result.output
    return result.output


def grid(line):
    return list(csv.reader(run(f"{line} --csv").splitlines()))


def test_list():
    assert len(json.loads(run("list --json"))) == 238
    assert [row[0] for row in grid("list -t mi200 -a f64")[1:]] == ["v_mfma_f64_16x16x4f64", "v_mfma_f64_4x4x4f64"]
    assert run("list -t gfx1100 --markdown").count("\n| v_wmma") == 6
    assert "No matrix instruction" in run("list -t gfx908 --sparse")


def test_info_on_every_instruction():
    for inst in lw.instructions():
        text = run(f"info {inst.name} -t {inst.target}")
        assert str(inst.arithmetic_evidence) in text
        assert str(inst.layout_evidence) in text


def test_info_as_json():
    facts = json.loads(run("info v_smfmac_f32_32x32x64_bf8_fp8 --json"))
    assert (facts["target"], facts["opcode"], facts["a"], facts["exact"]) == ("gfx950", 0x4E, "bf8", True)
    assert facts["operands"]["B"]["place"]["lane"] == "j + 32*(k//16%2)"
    assert facts["operands"]["index"]["files"] == ["VGPR"]
    assert json.loads(run("info v_mfma_f32_4x4x4f16 -t gfx908 --json"))["operands"]["D"]["files"] == ["AGPR"]


def test_layout_by_element():
    assert grid(f"layout {F16} A")[1 + 3][1 + 6] == grid(f"layout {F16} A --transpose")[1 + 6][1 + 3] == "v1{19}.[15:0]"
    assert grid(f"layout {F16} a --row 3 --col 6") == [["A", "6"], ["3", "v1{19}.[15:0]"]]
    assert grid("layout v_mfma_f32_32x32x64_f8f6f4 -a fp6 'a[3, 37]'")[1] == ["A[3][37]", "v[0:1]{35}.[35:30]"]
    assert grid("layout v_wmma_f32_16x16x16_f16 -t rdna3 B[0][1]")[1][1] == "v0{1,17}.[15:0]"
    (record,) = json.loads(run(f"layout {BLOCKS} A[1][2].B3 --cbsz 1 --json"))
    assert list(record.values()) == ["A", 1, 2, 3, 9, 1, 0, 16]


def test_layout_by_lane():
    assert grid(f"layout {F16} A -l 19 -r 1") == [["A: lane", "v1.[15:0]", "v1.[31:16]"], ["19", "A[3][6]", "A[3][7]"]]
    rows = grid(f"layout {BLOCKS} A --by-lane --cbsz 1")
    assert (rows[1][1], rows[5][1]) == ("A[0][0].B0 A[0][0].B1", "unused")
    assert grid("layout v_smfmac_f32_16x16x32_f16 -t gfx942 A -l 17")[1][2] == "A[1][8..11]#1"
    assert grid("layout v_wmma_i32_16x16x16_iu4 A -t rdna4 -w 64 -l 40")[1] == ["40", "unused"]
    assert len(json.loads(run(f"layout {F16} --by-lane --json"))) == 4 * 256


def test_layout_shows_signs():
    wmma = "layout v_wmma_f32_16x16x16_f16 -t rdna3 -l 1 -r 2 --neg-lo [1,0,1] --neg_hi 6"
    assert grid(f"{wmma} A")[1][1:] == ["-A[1][4]", "A[1][5]"]
    assert grid(f"{wmma} B")[1][1:] == ["B[4][1]", "-B[5][1]"]
    assert grid(f"{wmma} C")[1][1:] == ["-|C[4][1]|"]
    assert grid("layout v_mfma_f64_16x16x4_f64 -t gfx942 B[0][0] --blgp 2")[1][1] == "-v[0:1]{0}"


def test_what_feeds_an_output():
    assert grid(f"layout {BLOCKS} D[1][2].B3 --inputs")[1] == ["0", "v0{13}.[15:0]", "v0{14}.[15:0]", "v1{14}"]
    assert run(f"layout {BLOCKS} -l 14 -r 1 --inputs") == run(f"layout {BLOCKS} D[1][2].B3 --inputs")
    (output,) = json.loads(run("layout v_mfma_scale_f32_32x32x64_f8f6f4 D[1][2] --inputs --json"))
    assert len(output["inputs"]) == 1 + 2 * 64 + 2 * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("info v_wmma_f32_16x16x16_f16", "gfx1100, gfx1151, gfx1201; choose one with --target"),
        ("info v_mfma_f32_16x16x5_f32", "nearest names"),
        (f"layout {F16} E", "no operand 'E'"),
        (f"layout {F16} A[3][16]", "columns 0 to 15"),
        (f"layout {F16} A --lane 64", "lanes 0 to 63"),
        (f"layout {F16} A --register 2", "registers 0 to 1"),
        (f"layout {F16} --by-lane --block 1", "only block 0"),
        (f"layout {F16} --row 1 --lane 1", "not both"),
        (f"layout {F16} A[0][0] --inputs", "for elements of D"),
        (f"layout {BLOCKS} -l 0 --block 3 --inputs", "holds no element"),
        (f"layout {BLOCKS} --cbsz two", "give a whole number"),
        (f"layout {F16} --svg no/such/folder.svg", "cannot write"),
        (f"layout {F16} --svg - --json", "whole operands"),
    ],
)
def test_bad_input(line, message):
    assert message in run(f"{line}", status=1)


def test_the_manuals_commands_run(tmp_path, monkeypatch):
    lines = re.findall(r"\| `lanewise (.*)` \|", (Path(__file__).parents[2] / "docs/layouts.md").read_text("utf-8"))
    monkeypatch.chdir(tmp_path)
    for line in lines:
        run(line)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["layout.html", "layout.svg"]


def test_the_picture_labels_each_register():
    picture = ElementTree.fromstring(run(f"layout {F16} A --svg -"))
    boxes = [[child.text for child in box] for box in picture.iterfind("{*}g")]
    assert len(boxes) == 2 * 64
    assert ["A[3][6]: v1{19}.[15:0]", None, "19", "v1"] in boxes


@pytest.mark.parametrize("query", [{"a": "fp4", "scaled": True}, {"sparse": True}, {"blocks": 16}, {"a": "f64"}])
def test_the_page_is_self_contained_and_its_panels_do_not_overlap(query):
    inst = lw.instruction("gfx950", **query)
    page = inst.html()
    assert not re.search(r"""(src|href)=["'](?!data:)""", page)
    data = json.loads(re.search(r"const data = (.*);", page)[1])
    assert data["operands"]["B"]["places"][-1][3][2] == [list(inst.locate("B", 3, 2, inst.blocks - 1)[0])]
    cells = [
        (x, y)
        for panel in data["panels"]
        for x in range(panel["x"] // 8, (panel["x"] + panel["columns"] * panel["cell_width"]) // 8)
        for y in range(panel["y"] // 8, (panel["y"] + panel["rows"] * panel["cell_height"]) // 8)
    ]
    assert len(cells) == len(set(cells))


def test_only_a_terminal_gets_colours_and_bands(monkeypatch):
    assert "\x1b[" in run(f"layout {F16} A", color=True)
    assert "\x1b[" not in run(f"layout {F16} A")
    table = Table(["A", *range(8)], [[0, *["x" * 8] * 8]])
    assert in_bands(table) == [table]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "50")
    assert [band.columns for band in in_bands(table)] == [["A", 0, 1, 2, 3], ["A", 4, 5, 6, 7]]


def test_markdown_cells_stay_text():
    assert as_markdown(Table(["a"], [["|C| <b>\n2*k"]])).splitlines()[2] == r"| \|C\| \<b> 2\*k |"


def test_queries_load_no_heavy_library():
    script = (
        "import sys; from lanewise.cli import main\n"
        f"for line in ('list', 'info {F16}', 'layout {F16}', 'layout {F16} --html -'):\n"
        "    main(line.split(), standalone_mode=False)\n"
        "sys.exit(', '.join({'numpy', 'ml_dtypes', 'llvmlite', 'torch', 'rich'} & sys.modules.keys()) or 0)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
