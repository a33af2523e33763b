import pytest

from slicewise_common.files import ReadError, decode, json_values


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_few_accents_are_read_as_they_were_written(encoding):
    assert decode("é è ê".encode(encoding)) == "é è ê"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("plain\ncafé".encode("cp1252"), "line 2 is not UTF-8 text; save it as UTF-8"),
        ("plain".encode("utf-16-le"), "zero bytes.*save it as UTF-8"),
        ("plain".encode("utf-32"), "zero bytes"),
    ],
)
def test_any_other_encoding_is_refused_with_the_way_out(content, message):
    with pytest.raises(ReadError, match=message):
        decode(content)


def test_json_values_may_span_lines_and_know_where_they_begin():
    assert list(json_values('{"a":\n 1}\n\n[2] 3\n')) == [(1, {"a": 1}), (4, [2]), (4, 3)]
