"""Runs batches against a service that says its texts back in capitals, and that can misbehave."""

import asyncio
import gzip
import json
import random
import tracemalloc
from contextlib import AsyncExitStack

import pyarrow
import pytest
from aiohttp import web
from pyarrow import parquet

from slicewise.batch import runner, sender
from slicewise.batch.errors import BatchError
from slicewise_common.files import ReadError
from tests.support.http import serving
from tests.support.paths import SCRIPTS
from tests.support.waiting import eventually

TEXTS = ["fine", 'a "quote", and a comma', "two\nlines", "naïve"]
CSV = 'id,text\n1,fine\n2,"a ""quote"", and a comma"\n3,"two\nlines"\n4,naïve\n'
JSON_LINES = "".join(
    json.dumps({"id": str(id_), "text": text}, ensure_ascii=False) + "\n" for id_, text in enumerate(TEXTS, 1)
)


class Service:
    def __init__(self, folder):
        self.folder = folder
        self.output = folder / "out.jsonl"
        self.inputs = [{"name": "text", "datatype": "BYTES"}]
        self.capacity = 1000
        self.in_flight = self.refused = self.rows = 0
        self.stop_at = None
        self.priorities = set()

    async def handle(self, request):
        if request.method == "GET":
            described = {"/v1/models": {"data": [{"id": "m"}]}, "/v2/models/m": {"inputs": self.inputs}}.get(
                request.path
            )
            return web.json_response(described or {"error": "there is no such model"}, status=200 if described else 404)
        self.priorities.add(request.headers["Slicewise-Priority"])
        body = await request.json()
        if self.in_flight >= self.capacity or (self.stop_at and self.rows >= self.stop_at):
            self.refused += 1
            return web.json_response({"error": "busy"}, status=503)
        self.in_flight += 1
        await asyncio.sleep(random.random() / 500)
        self.in_flight -= 1
        if "instances" not in body:
            return web.json_response({"path": request.path, **body})
        rows = [each.get("text", each) if isinstance(each, dict) else each for each in body["instances"]]
        if status := next((int(each[7:]) for each in rows if str(each).startswith("status ")), None):
            return web.json_response({"error": "no good"}, status=status)
        self.rows += len(rows)
        return web.json_response({"predictions": [each.upper() if isinstance(each, str) else each for each in rows]})

    def write(self, content):
        (self.folder / "in").write_bytes(content.encode() if isinstance(content, str) else content)
        return str(self.folder / "in")

    async def run(self, content, model="m", columns=None, give_up_seconds=30):
        source = content if str(content).startswith("s3:") else self.write(content)
        settings = runner.BatchSettings(
            self.url + "/", model, source, self.output, columns or {}, None, 8, 16, give_up_seconds
        )
        await runner.run(settings, lambda _: None)
        return self.lines

    @property
    def lines(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]


@pytest.fixture
async def service(tmp_path, monkeypatch):
    random.seed(1)
    monkeypatch.setattr(sender, "_FIRST_PAUSE_SECONDS", 0.002)
    async with AsyncExitStack() as stack:
        service = Service(tmp_path)
        service.url = await stack.enter_async_context(serving(service.handle))
        yield service


def as_parquet(**columns):
    sink = pyarrow.BufferOutputStream()
    parquet.write_table(pyarrow.table(columns), sink, row_group_size=3)
    return sink.getvalue().to_pybytes()


def numbered(count):
    return "".join(f'{{"text": "row {number}"}}\n' for number in range(count))


def outputs(lines):
    return [line["output"] for line in lines]


@pytest.mark.parametrize(
    "content",
    [
        JSON_LINES,
        "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n").rstrip(),
        gzip.compress(JSON_LINES.encode()),
        CSV,
        CSV.replace("\n", "\r\n").encode("utf-16"),
        'Reviews\n\nID; Text\n1;fine\n;\n2;"a ""quote"", and a comma"\n3;"two\nlines"\n4;naïve',
        as_parquet(id=list("1234"), stars=[1, 2, 3, 4], text=TEXTS),
    ],
    ids=["jsonl", "windows", "gzip", "csv", "utf-16", "spreadsheet", "parquet"],
)
async def test_every_form_of_a_file_gives_the_same_answers_at_low_priority(service, content):
    lines = await service.run(content)
    assert [(each["row"], each["id"], each["output"], each["error"]) for each in lines] == [
        (number, str(number), text.upper(), None) for number, text in enumerate(TEXTS, 1)
    ]
    assert service.priorities == {"low"}


async def test_an_object_in_a_store_is_read_by_ranges(service, monkeypatch):
    (service.folder / "object").write_bytes(as_parquet(text=TEXTS))

    async def store(_):
        return web.FileResponse(service.folder / "object")

    async with serving(store) as url:
        for name, value in {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}.items():
            monkeypatch.setenv(name, value)
        assert outputs(await service.run("s3://bucket/rows.parquet")) == [text.upper() for text in TEXTS]


async def test_a_bad_row_is_recorded_in_its_place_and_its_neighbours_are_answered(service):
    rows = [b'"a"', b'"status 400"', b'{"text": "cut', b'{"text": "caf\xe9"}', b'{"other": 1}', b'"status 500"', b'"b"']
    lines = await service.run(b"\n".join(rows))
    assert outputs(lines) == ["A", None, None, None, None, None, "B"]
    assert [line["error"]["message"][:24] for line in lines[1:6]] == [
        "no good",
        "line 3 is not JSON: Inva",
        "line 4 is not UTF-8 text",
        "line 5 has none of the m",
        "no good",
    ]


async def test_an_empty_cell_gets_no_answer_that_could_pass_for_a_real_one(service):
    _, total = await service.run("id,text\n1,fine\nTotal,\n")
    assert total["error"]["message"] == "line 3 has nothing in the column 'text'"


async def test_a_tables_cells_become_numbers_for_a_model_that_takes_them(service):
    service.inputs = [{"name": "Age", "datatype": "FP64"}, {"name": "city", "datatype": "BYTES"}]
    lines = await service.run("age,town\n31,007\n,Oslo\nold,Rome\n1,2,3\n", columns={"city": "Town"})
    assert outputs(lines) == [{"Age": 31, "city": "007"}, {"Age": None, "city": "Oslo"}, None, None]
    assert "line 5 has more cells than the header" in lines[3]["error"]["message"]


async def test_openais_batch_file_is_answered_in_openais_format(service):
    def line(id_, url, **body):
        return json.dumps({"custom_id": id_, "method": "POST", "url": url, "body": body}) + "\n"

    chat = line("a", "/v1/chat/completions", model="gpt", messages=[], stream=True)
    first, second, third = await service.run(
        chat + line("b", "/v1/embeddings", model="m:legal", input="x") + line("c", "/admin")
    )
    assert (first["custom_id"], first["response"]["status_code"], first["error"]) == ("a", 200, None)
    assert first["response"]["body"] == {"path": "/v1/chat/completions", "model": "m", "messages": []}
    assert second["response"]["body"]["model"] == "m:legal"
    assert (third["custom_id"], third["response"], "names a route" in third["error"]["message"]) == ("c", None, True)


async def test_an_engine_that_describes_no_inputs_gets_a_tables_prompts_as_completions(service):
    service.inputs = None
    assert outputs(await service.run("id,prompt\n1,Hi\n")) == [
        {"path": "/v1/completions", "prompt": "Hi", "model": "m"}
    ]


@pytest.mark.parametrize(
    ("content", "columns", "expected"),
    [
        ('{"id": 1, "X": [1.5, 2], "prompt": "Hi"}', {}, {"X": [1.5, 2], "prompt": "Hi"}),
        ('{"input": [1]}', {}, {"input": [1]}),
        ("[1, 2]", {}, [1, 2]),
        (as_parquet(id=[1], x=[0.5]), {}, {"x": 0.5}),
        ("id,text\n1,fine\n", {}, "FINE"),
        ("Review,stars\nfine,5\n", {"": "review"}, {"review": "fine"}),
        ('{"a": 1, "b": 2, "c": 3}', {"x": "a", "y": "c"}, {"x": 1, "y": 3}),
    ],
    ids=["fields", "input", "list", "parquet", "csv", "column", "renamed"],
)
async def test_a_handler_that_declares_no_inputs_gets_the_rows_fields(service, content, columns, expected):
    service.inputs = []
    assert outputs(await service.run(content, columns=columns)) == [expected]


async def test_a_cell_is_not_guessed_to_be_a_number_or_a_text(service):
    service.inputs = []
    with pytest.raises(ReadError, match="line 2 may have a number or a text in 'x'; declare the model's inputs"):
        await service.run("x\n007\n", columns={"": "x"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it has no rows"),
        ("review,stars\nfine,5\n", "name one with --column"),
        ('[\n{"text": "a"}\n]', "one JSON document"),
        ('text\n"never closed\nnext\n', "line 2: a quote may never be closed"),
        ("text,Text\na,b\n", "two columns are called"),
        (b"PAR1 and no more", "it is damaged"),
        (gzip.compress(JSON_LINES.encode())[:-20], "it is damaged"),
    ],
)
async def test_a_file_that_cannot_be_read_is_refused_with_the_cause_before_any_output(service, content, message):
    with pytest.raises(ReadError, match=message):
        await service.run(content)
    assert not service.output.exists()


async def test_a_model_that_is_not_there_or_a_key_that_is_refused_marks_no_row_as_failed(service):
    with pytest.raises(BatchError, match="404: there is no such model"):
        await service.run(JSON_LINES, model="other")
    with pytest.raises(BatchError, match="answered 401"):
        await service.run('"status 401"\n')
    assert service.lines == []


async def test_a_busy_service_slows_the_batch_down_and_gets_every_row_once_in_order(service):
    service.capacity = 3
    assert outputs(await service.run(numbered(4000))) == [f"ROW {number}" for number in range(4000)]
    assert service.rows == 4000
    assert 0 < service.refused < 250


async def test_a_service_that_answers_nothing_ends_the_batch_with_what_it_has(service):
    service.stop_at = 16
    with pytest.raises(BatchError, match=r"nothing has been answered for 0\.5 s: busy"):
        await service.run(numbered(400), give_up_seconds=0.5)
    assert 16 <= len(service.lines) < 400


async def test_a_killed_batch_goes_on_with_no_row_lost_or_doubled(service):
    service.stop_at = 1000
    content = numbered(3000)
    flags = ["--model=m", f"--input={service.write(content)}", f"--output={service.output}"]
    process = await asyncio.create_subprocess_exec(SCRIPTS / "slicewise", "batch", f"{service.url}/v1", *flags)
    await eventually(lambda: service.refused and service.output.stat().st_size, 60)
    with pytest.raises(BatchError, match="another batch is writing"):
        await service.run(content)
    process.kill()
    await process.wait()
    service.output.write_bytes(service.output.read_bytes()[:-9])
    kept = service.output.read_bytes().count(b"\n")
    service.stop_at = None
    service.rows = 0
    assert outputs(await service.run(content)) == [f"ROW {number}" for number in range(3000)]
    assert 3000 - kept <= service.rows < 3000


@pytest.mark.parametrize("other", [JSON_LINES.replace("fine", "poor"), JSON_LINES.partition("\n")[0]])
async def test_the_answers_to_another_input_are_neither_continued_nor_overwritten(service, other):
    before = await service.run(JSON_LINES)
    with pytest.raises(BatchError, match="is no answer to that row"):
        await service.run(other)
    assert service.lines == before


async def test_a_file_that_is_no_output_is_left_as_it_is(service):
    service.output.write_text("my notes")
    with pytest.raises(BatchError, match="is no answer to that row"):
        await service.run(JSON_LINES)
    assert service.output.read_text() == "my notes"


async def test_memory_does_not_grow_with_the_file(service):
    async def peak(rows):
        service.output.unlink(missing_ok=True)
        source = service.write(numbered(rows).replace("row", "x" * 2000))
        tracemalloc.start()
        try:
            settings = runner.BatchSettings(service.url + "/", "m", source, service.output, {}, None, 8, 4, 30)
            await runner.run(settings, lambda _: None)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert await peak(8000) < await peak(1000) + 2**22
