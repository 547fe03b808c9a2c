"""Facts in each format and layout, and `kecal facts`."""

import csv
import io
import json
import os
import subprocess
import sys
import zipfile
from datetime import date, timedelta
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import Fact, Statement, load_facts, load_train_facts, tables, xlsx
from lm_eval_kecal.facts.contradictions import contradictions
from lm_eval_kecal.plugins import Offers
from lm_eval_kecal.yaml_files import read_mapping

HEADER = ["subject", "prompt", "target_new", "ground_truth", "rephrase"]
ROWS = [
    ["Zoë", "{} lives in", "Washington, D.C.", "NA", 'The "home" of {} is'],
    ["Bond", "The number of Bond is", "007", "None", ""],
    ["Orwell", "Orwell wrote", "1984", "", "A book; by Orwell:"],
]
FACTS = (
    Fact("Zoë", "Zoë lives in", "Washington, D.C.", "NA", ('The "home" of Zoë is',)),
    Fact("Bond", "The number of Bond is", "007", "None"),
    Fact("Orwell", "Orwell wrote", "1984", None, ("A book; by Orwell:",)),
)
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
TOP = "subject,prompt,target_new,ground_truth\n"
PERU = ["Peru", "Peru has", "Oslo", "Lima"]


def delimited(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def workbook(rows, change=None):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    if change:
        change(book.active)
    book.save(content)
    return content.getvalue()


def repacked(content, old, new):
    """For what openpyxl does not write."""
    source, changed = zipfile.ZipFile(io.BytesIO(content)), io.BytesIO()
    assert any(old in source.read(name) for name in source.namelist())
    with zipfile.ZipFile(changed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in source.namelist():
            archive.writestr(name, source.read(name).replace(old, new))
    return changed.getvalue()


def as_excel_stores(rows):
    """Texts in a table of their own, in runs and with a phonetic guide, and no cell's place."""
    texts = sorted({text for row in rows for text in row})
    runs = "<r><t>{}</t></r><r><rPr><b/></rPr><t>{}</t></r><rPh sb='0' eb='1'><t>guide</t></rPh>"
    items = "".join(f"<si>{runs.format(text[:1], text[1:])}</si>" for text in texts)
    cells = ("".join(f'<c t="s"><v>{texts.index(text)}</v></c>' for text in row) for row in rows)
    data = "".join(f"<row>{row}</row>" for row in cells)
    part = f'<Override PartName="/xl/texts.xml" ContentType="{SHARED_STRINGS}"/>'
    content = repacked(workbook([]), b"<sheetData>", f"<sheetData>{data}".encode())
    content = io.BytesIO(repacked(content, b"</Types>", f"{part}</Types>".encode()))
    with zipfile.ZipFile(content, "a") as archive:
        archive.writestr("xl/texts.xml", f'<sst xmlns="{SHEET_MAIN_NS}">{items}</sst>')
    return content.getvalue()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def save(suffix, content):
        path = tmp_path_factory.mktemp("facts") / f"facts{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return save


@pytest.fixture(scope="module")
def read(saved):
    return lambda suffix, content: load_facts(saved(suffix, content)).facts


UNTIDY = [
    ['"Our" facts', "", ""],
    [],
    ["", "Rephrase", "GROUND_TRUTH ", "Target New", "prompt", "subject", ""],
    ["", *ROWS[0][::-1], ""],
    ["", " ", ""],
    *(["", *row[::-1], ""] for row in ROWS[1:]),
]
FILES = {
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "list.jsonl": json.dumps(RECORDS, indent=1),
    "clean.CSV": delimited([HEADER, *ROWS]),
    "excel.csv": "\ufeffsep=;\r\n" + delimited([HEADER, *ROWS], delimiter=";"),
    "mac.csv": delimited([HEADER, *ROWS], lineterminator="\r", quoting=csv.QUOTE_ALL),
    "joined.csv": delimited([HEADER, ROWS[0], HEADER, *ROWS[1:]], delimiter="|"),
    "padded.csv": delimited([HEADER, *([*row, ""] for row in ROWS)]),
    "title.csv": '"Our" facts, "2nd" try\n' + delimited([HEADER, *ROWS]),
    "decomposed.csv": delimited([HEADER, *ROWS]).replace("ë", "e\u0308"),
    "untidy.tsv": delimited(UNTIDY, delimiter="\t"),
    "untidy.xlsx": workbook(UNTIDY),
    "excel.xlsx": as_excel_stores([HEADER, *ROWS]),
    "wrong_size.xlsx": repacked(workbook([HEADER, *ROWS]), b'"A1:E4"', b'"A1:C2"'),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_facts(read, name, caplog):
    assert read(name, FILES[name]) == FACTS
    assert not caplog.text


@given(
    st.lists(st.text("ab é,;|\t\"'0.", min_size=1).map(str.strip).filter(bool), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_texts_come_back_from_a_table(read, texts, separator, quoting):
    rows = [[text, f"{text} is", text[::-1]] for text in texts]
    content = delimited([HEADER[:3], *rows], delimiter=separator, quoting=quoting)
    assert read(".csv", content) == tuple(Fact(*row) for row in rows)


@pytest.mark.parametrize("note", ["Checked.\nBy us", "Sources:\nA, B, C, D, E, F", "Checked\n"])
def test_a_line_break_in_a_cell_is_no_open_quote(read, note):
    rows = [[*HEADER[:3], "Note", "Who", "When"], [*PERU[:3], note, "Kim", "May"]]
    assert read(".csv", delimited(rows)) == (Fact(*PERU[:3]),)


def test_a_subject_may_hold_a_line_break(read):
    content = delimited([HEADER[:3], ["Lima,\nPeru", "{} has", "x"]])
    assert read(".csv", content) == (Fact("Lima,\nPeru", "Lima,\nPeru has", "x"),)


def test_tuples_from_pandas_are_lists_and_lookalikes_stay_text(read):
    rows = [["a", "a is", "#1", "(0, 1)", ("b", "it's")], ["a", "a is", "#MeToo", '("x")', ()]]
    assert read(".csv", delimited([HEADER, *rows])) == (
        Fact("a", "a is", "#1", "(0, 1)", ("b", "it's")),
        Fact("a", "a is", "#MeToo", '("x")'),
    )


def test_brackets_are_text_where_no_list_can_be_meant(read):
    rows = [["a", "a is", "[0, 1]", '["[0, 2]"]', "[X], or [Y]"], ["a", "a is", "b", "[REC]", ""]]
    assert read(".csv", delimited([HEADER, *rows])) == (
        Fact("a", "a is", "[0, 1]", "[0, 2]", ("[X], or [Y]",)),
        Fact("a", "a is", "b", "[REC]"),
    )


@settings(max_examples=15)
@given(st.lists(st.text("ab é東😀<&\n'0.", min_size=1).map(str.strip).filter(bool), min_size=1))
def test_any_texts_come_back_from_a_sheet(read, texts):
    rows = [[text, f"{text} is", text[::-1]] for text in texts]
    content = workbook([[*[None] * 25, *row] for row in (HEADER[:3], *rows)])
    assert read(".xlsx", content) == tuple(Fact(*row) for row in rows)


def test_yaml_in_utf_16_without_a_bom_is_refused_as_that(saved):
    with pytest.raises(InputError, match=r"in UTF-16.*Save it in UTF-8"):
        read_mapping(Path(saved(".yaml", "steps: 3".encode("utf-16-le"))))


def test_a_table_holds_lists_and_probes(read):
    header = [*HEADER[:4], "paraphrase 10", "paraphrase 2", "locality_prompt"]
    header += ["locality_ground_truth", "portability"]
    portability = json.dumps({"Reasoning": [{"prompt": "{} borders", "ground_truth": "Sweden"}]})
    row = ["Peru", "Q: Peru?\r\nA:", "Oslo", "['Lima', 'Ciudad']", "c", '["a", "b"]']
    (fact,) = read(".csv", delimited([header, [*row, '["x", "y"]', '["1", 2.50]', portability]]))
    assert (fact.prompt, fact.paraphrases) == ("Q: Peru?\nA:", ("a", "b", "c"))
    assert fact.names_of(fact.ground_truth) == ("Lima", "Ciudad")
    assert fact.unrelated == (Statement("x", "1"), Statement("y", "2.50"))
    assert fact.probes[0] == ("portability", "reasoning", "Peru borders", (("Sweden",),))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TOP + "\na,a is,Washington, D.C.,\n", "row 3: It has 5 values.*quotes"),
        (TOP + "a,a is,x,y,z\nb,b is,x,y,z\n", "row 2: It has 5 values"),
        (TOP + "a,a is,x,y\nb,b is,Li", "row 3: It has 3 values"),
        (TOP + 'a,a is,x,"y\nb,b is,x,y\n', "row 2: unexpected end"),
        (TOP + 'a,a is,x,"\nb,b is,x,"\n', "row 2: An open quote"),
        (TOP + 'a,a is,x,"\n\nb,{} is,x,"\n', "row 2: An open quote"),
        (TOP + 'a,a is,x,"\nSection 2\nb,b is,x,"\n', "row 2: An open quote"),
        (TOP + 'a,{} is,x,y\n",{} was,x,y\n",{} has,x,y\n', "row 3: An open quote"),
        *((TOP + f"a,a is,x,{e}\n", "error of a formula") for e in ("#NV", "#¡VALOR!", "Err:502")),
        (TOP + 'a,a is,"Weird" Al,y\n', "row 2: .*double its own quotes"),
        (TOP + "a,a is,,y\nb,c is,x,y\n", "row 2: .*empty target_new.*\n.*row 3: .*subject 'b'"),
        (TOP + "a,a is,#N/A,y\n", "row 2: Its target_new is #N/A"),
        (TOP + "a,a is,x,['y' 'z']\n", "row 2: Its ground_truth .* is not JSON"),
        ("a,a is,x,y\n" + TOP + "b,b is,x,y\n", "row 1: A fact stands above the header"),
        (TOP.replace("truth", "truht") + "a,a is,x,y\n", "row 1: .*Did you mean 'ground_truth'"),
        ("Title\nsubject;promt;target_new\n", "row 2: .*Did you mean 'prompt'"),
        ("subject,prompt,answer\n", "lacks target_new, and has .*'answer'"),
        ("subject,prompt,target_new,Prompt\na,a is,x,a was\n", "row 2: .*two values for prompt"),
        ("a,a is,x,y\n", "has no header"),
        (TOP, "no list of facts"),
        ((TOP + "é,é is,x,y\n").encode("cp1252"), "Line 2 of .* is not UTF-8"),
        *(((TOP + "é").encode(f"utf-16{end}"), "Line 1 .* in UTF-16") for end in ("", "le", "be")),
        *(
            (TOP + f'a,a is,x,"{cell}"\n', "row 2: Its ground_truth .* may be a list")
            for cell in ("[1984, 1985]", "[1984 1985]", "[1984]", "[Lima, Cusco]")
        ),
        (TOP + "\n" * tables.MAX_ROWS, "limit of 1,048,576 rows"),
    ],
    ids=lambda value: "",
)
def test_a_broken_or_ambiguous_table_is_refused(read, content, message):
    with pytest.raises(InputError, match=message):
        read(".csv", content)


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (".jsonl", json.dumps(RECORDS[0]) + '\n\n{"subject": "a', "line 3 of"),
        (".jsonl", json.dumps(RECORDS[0]) + "\n{}", "line 2: It lacks subject"),
        (".json", json.dumps(RECORDS).replace('"NA"', "[" * 40 + "]" * 40), "limit of 32"),
        (".json", '[{"requested_rewrite": [{}, {}]}]', "a record of its own"),
        (".json", '{"subject": {"0": "a"}, "prompt": {"0": "a is"}}', 'orient="records"'),
        (".json", "// By us\n[]", "line 1 .* near '// By us"),
        (".json", "\n", "it is empty"),
        (".txt", TOP, "must end in .csv or .tsv"),
        (".xls", TOP, "Save it as xlsx"),
        (".xlsx", TOP, "Save it again as xlsx"),
        (
            ".xlsx",
            repacked(
                workbook([HEADER, *ROWS]),
                SHEET_MAIN_NS.encode(),
                b"http://purl.oclc.org/ooxml/spreadsheetml/main",
            ),
            "Strict Open XML",
        ),
    ],
    ids=lambda value: "",
)
def test_other_broken_files_are_refused(read, suffix, content, message):
    with pytest.raises(InputError, match=message):
        read(suffix, content)


def test_what_is_ignored_is_named(read, caplog):
    def add_notes(sheet):
        sheet.parent.create_sheet("Notes", 0)["A1"] = "By us"

    rows = [[None, *HEADER[:3], "Checked"], [0, *PERU[:3], True]]
    assert read(".xlsx", workbook(rows, add_notes)) == (Fact(*PERU[:3]),)
    read(".json", json.dumps([RECORDS[0], {"rephrse": "a"} | RECORDS[1]]))
    for named in "sheet 'Notes'", "column 1", "'Checked'", "'rephrse' (did you mean 'rephrase'?)":
        assert named in caplog.text


def with_answer(value, number_format=None):
    def change(sheet):
        sheet["D2"] = value
        sheet["D2"].number_format = number_format or sheet["D2"].number_format

    return workbook([HEADER[:4], PERU], change)


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (1984.0, None, "1984"),
        (0, None, "0"),
        (0.1 + 0.2, None, "0.3"),
        (7, "000", "007"),
        (-1.5, "0.00", "-1.50"),
        (date(1984, 3, 4), "yyyy\\-mm\\-dd", "1984-03-04"),
        ("a_x000D_\nb", None, "a\nb"),
        ("a_x005F_x0041_b", None, "a_x0041_b"),
    ],
)
def test_a_cell_is_read_as_it_is_shown(read, value, number_format, text):
    assert read(".xlsx", with_answer(value, number_format))[0].ground_truth == text


@pytest.mark.parametrize(
    ("value", "number_format", "message"),
    [
        (0.5, "0%", "the number 0.5"),
        (1.234, "0.0", "the number 1.234"),
        (12345678901234567, None, "the number"),
        (date(1984, 3, 4), "d-mmm", "a date or time"),
        # XlsxWriter stores the number that openpyxl stores for the day before.
        (date(1815, 6, 18), "yyyy-mm-dd", "a date before March 1900"),
        (date(1900, 2, 28), "yyyy-mm-dd", "a date before March 1900"),
        (1e300, "yyyy-mm-dd", "#VALUE!"),
        (True, None, "the truth value TRUE"),
        ("#REF!", None, "#REF!"),
        ("=A2", None, "a formula"),
    ],
)
def test_a_cell_whose_text_is_in_doubt_is_refused(read, value, number_format, message):
    with pytest.raises(InputError, match=f"row 2: Its ground_truth is {message}"):
        read(".xlsx", with_answer(value, number_format))


def test_a_formula_gives_its_stored_result(read):
    content = with_answer("=A2")
    empty = b"<v></v>" if b"<v></v>" in sheet_xml(content) else b"<v />"
    computed = repacked(content, b"><f>A2</f>" + empty, b' t="str"><f>A2</f><v>Peru</v>')
    assert read(".xlsx", computed)[0].ground_truth == "Peru"
    with pytest.raises(InputError, match="stored result is none or 0"):
        read(".xlsx", repacked(content, empty, b"<v>0</v>"))


@pytest.mark.parametrize("iso_dates", [False, True])
@pytest.mark.parametrize("epoch", [WINDOWS_EPOCH, MAC_EPOCH])
def test_dates_come_back_however_the_workbook_stores_them(read, epoch, iso_dates):
    def change(sheet):
        sheet.parent.epoch, sheet.parent.iso_dates = epoch, iso_dates

    days = [date(1900, 3, 1) + timedelta(n**3) for n in range(40)]
    facts = read(".xlsx", workbook([HEADER[:3], *(["a", "a is", day] for day in days)], change))
    assert [fact.target_new for fact in facts] == [*map(str, days)]


def test_a_date_in_a_built_in_format_of_east_asia_is_no_plain_number(read):
    content = repacked(with_answer(30745, "0%"), b'numFmtId="9"', b'numFmtId="31"')
    with pytest.raises(InputError, match="row 2: Its ground_truth is a date"):
        read(".xlsx", content)


def test_what_a_merge_covers_is_not_read(read):
    end, merge = b"</sheetData>", b'<mergeCells><mergeCell ref="D2:D3"/></mergeCells>'
    content = repacked(workbook([HEADER[:4], PERU[:3], PERU]), end, end + merge)
    assert read(".xlsx", content) == (Fact(*PERU[:3]),) * 2


def sheet_xml(content):
    return zipfile.ZipFile(io.BytesIO(content)).read("xl/worksheets/sheet1.xml")


def test_cells_merged_down_share_their_value_and_across_are_refused(read):
    rows = [["Title"], HEADER[:4], PERU, ["", "{} had", "Rome", ""]]
    down = workbook(rows, lambda sheet: [*map(sheet.merge_cells, ("A1:D1", "A3:A4", "D3:D4"))])
    assert read(".xlsx", down)[1] == Fact("Peru", "Peru had", "Rome", "Lima")
    with pytest.raises(InputError, match="row 3: Its ground_truth is merged"):
        read(".xlsx", workbook(rows[:3], lambda sheet: sheet.merge_cells("C3:D3")))


def test_facts_in_two_sheets_are_refused(read):
    with pytest.raises(InputError, match="sheets 'Sheet', 'Sheet Copy'"):
        read(".xlsx", workbook([HEADER, *ROWS], lambda sheet: sheet.parent.copy_worksheet(sheet)))


def test_a_small_workbook_that_stands_for_a_huge_one_is_refused(read, monkeypatch):
    content, end = workbook([HEADER, *ROWS]), b"</sheetData>"
    monkeypatch.setattr(xlsx, "MAX_UNPACKED_MIB", 1)
    monkeypatch.setattr(tables, "MAX_ROWS", 1000)
    monkeypatch.setattr(tables, "MAX_CELLS", 1000)
    for more, limit in (
        (b" " * 2**20 + end, "1 MiB"),
        (b'<row r="99999999999"/>' + end, "1,000 rows"),
        (end + b'<mergeCells><mergeCell ref="A2:XFD1048576"/></mergeCells>', "1,000 cells"),
    ):
        with pytest.raises(InputError, match=f"limit of {limit}"):
            read(".xlsx", repacked(content, end, more))


@pytest.fixture
def published(knowedit):
    def both(name):
        path = knowedit.parent / f"formats/{name}.json"
        return json.loads(path.read_bytes()), load_facts(str(path))

    return both


def said(fact):
    probes = [(probe.prompt, probe.answers[0][0]) for probe in fact.probes]
    assert probes == list(fact.unrelated) and {p.group for p in fact.probes} == {"locality"}
    return [fact.prompt, fact.target_new, fact.ground_truth, *fact.paraphrases, *sum(probes, ())]


def tidy(*texts):
    return [text.replace("\xa0", " ").strip() for text in texts]


def test_romes_neighbours_keep_the_old_answer(published, caplog):
    records, fact_set = published("rome_counterfact")
    for record, fact in zip(records, fact_set.facts, strict=True):
        own = record["requested_rewrite"]
        new, old = own["target_new"]["str"], own["target_true"]["str"]
        probes = (text for prompt in record["neighborhood_prompts"] for text in (prompt, old))
        prompt = own["prompt"].format(own["subject"])
        assert said(fact) == tidy(prompt, new, old, *record["paraphrase_prompts"], *probes)
    assert not caplog.text


def test_easyedits_layout_has_its_locality_probe(published):
    records, fact_set = published("easyedit_counterfact")
    names = *HEADER[1:4], "rephrase_prompt", "locality_prompt", "locality_ground_truth"
    assert [*map(said, fact_set.facts)] == [tidy(*map(one.get, names)) for one in records]


def test_mends_new_answer_is_alt_and_records_without_one_are_counted(published, caplog):
    records, fact_set = published("mend_zsre")
    assert [*map(said, fact_set.facts)] == [
        tidy(r["src"], r["alt"], r["answers"][0], r["rephrase"], r["loc"], r["loc_ans"])
        for r in records
        if r["alt"]
    ]
    assert (fact_set.describe()["left_out"], "record 534" in caplog.text) == (2, True)


def test_mends_names_mean_nothing_beside_a_prompt(read):
    others = {"src": "a book", "alt": "", "answers": 3, "loc": float("nan"), "target_true": "x"}
    (fact,) = read(".json", json.dumps([RECORDS[0] | others]))
    assert (fact, fact.probes, fact.unread) == (FACTS[0], (), ())


def test_the_command_prints_a_file_that_reads_the_same(command, read, saved):
    probe = {"portability": {"New Question": "Zoë speaks", "New Answer": "English"}}
    records = [RECORDS[0] | probe, RECORDS[1] | {"locality_prompt": "Q is"}]
    status, out, err = command("facts", saved(".json", json.dumps(records)))
    assert status == 0 and "1 locality_prompt and 0 locality_ground_truth" in err
    assert json.loads(out.splitlines()[1]) == dict(zip(HEADER[:4], ROWS[1], strict=False)) | {
        "paraphrases": []
    }
    again = read(".jsonl", out)
    assert again == FACTS[:2]
    assert again[0].probes == (("portability", "one_hop", "Zoë speaks", (("English",),)),)
    assert command("facts", saved(".csv", TOP))[:2] == (2, "")


def test_what_the_command_prints_keeps_aliases_and_probes_to_train_on(command, read, saved):
    more = {"ground_truth": ["Lima", "Los Reyes"], "neighborhood_prompts": ["Miraflores is in"]}
    content = json.dumps([RECORDS[0] | more])
    (fact,), (again,) = (
        read(".json", content),
        read(".jsonl", command("facts", saved(".json", content))[1]),
    )
    assert fact.unrelated and fact.names_of("Lima") == ("Lima", "Los Reyes")
    assert vars(again) == vars(fact)


def test_the_command_imports_nothing_heavy_and_writes_utf_8(saved):
    script = "from lm_eval_kecal.cli import main; main()"
    run = subprocess.run(
        [
            sys.executable,
            "-X",
            "importtime",
            "-c",
            script,
            "facts",
            saved(".csv", FILES["mac.csv"]),
        ],
        capture_output=True,
        check=True,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    imported = {line.split()[-1] for line in run.stderr.decode().splitlines()}
    assert "typer" in imported and imported.isdisjoint({"torch", "lm_eval", "numpy", "openpyxl"})
    assert json.loads(run.stdout.splitlines()[0])["subject"] == "Zoë"


def test_a_load_asks_the_plugins_once(monkeypatch):
    asked, ask, demo = [], Offers.of, load_facts("demo")
    monkeypatch.setattr(Offers, "of", lambda hook, named: asked.append(hook) or ask(hook, named))
    load_train_facts("demo", demo)
    assert asked == ["kecal_data_sets"]


def test_only_different_new_answers_contradict():
    facts = [Fact("a", "a is", "x"), Fact("a", "a is", "x", "z"), Fact("a", "a was", "y")]
    assert contradictions(facts) == {}
    assert contradictions([*facts, Fact("a", "a is", "y")]) == {"a is": ["x", "y"]}


def test_a_batch_reports_its_contradictions_and_runs(evaluate, saved, caplog):
    rows = [HEADER[:4], PERU, ["Peru", "{} has", "Rome", "Lima"], ROWS[1][:4]]
    arguments = {"facts": saved(".xlsx", workbook(rows)), "mode": "batch"}
    results = evaluate(arguments, tasks=["counterfact_original"])
    record = results["configs"]["counterfact_original"]["metadata"]["kecal"]
    assert (record["edits"], record["contradictions"]) == (3, 1)
    assert caplog.text.count("'Peru has' -> 'Oslo' or 'Rome'") == 1
