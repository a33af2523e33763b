import pytest

from slicewise.bench.target import read_bodies


@pytest.mark.parametrize("text", ['{"prompt": "a"}\n\n{"prompt": "b"}', '[{"prompt": "a"},\n {"prompt": "b"}]'])
def test_requests_may_be_lines_or_an_array(text):
    assert read_bodies(text) == [b'{"prompt": "a"}', b'{"prompt": "b"}']


def test_an_array_of_anything_else_is_one_body():
    assert read_bodies('[{"age": 1}, {"age": 2}]') == [b'[{"age": 1}, {"age": 2}]']
