import pytest

from tests.support.conformance import assert_conforms
from tests.support.text_references import TAGS, entities_case, save_toy


async def test_a_real_model_finds_entities_past_its_limit():
    long = "🙂👍🏽 Ada Lovelace left Ockham. " + "It rained, and then it rained more. " * 60 + "She came to Turin."
    case = entities_case("dslim/bert-base-NER", [long, "", "Øystein ☃ left the United Nations."])
    found = [long[each["start"] : each["end"]] for each in case.expected[0]["entities"]]
    assert (found[0], found[-1]) == ("Ada Lovelace", "Turin")
    await assert_conforms(case)


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize(
    ("model_type", "tokenizer", "parameters"),
    [
        ("roberta", {}, {}),
        ("fnet", {}, {"stride": 0}),
        ("gpt2", {"wraps": False}, {"aggregation_strategy": "first"}),
        ("deberta-v2", {"truncation_side": "left"}, {"aggregation_strategy": "max", "stride": 30}),
        ("bert", {}, {"aggregation_strategy": "average", "ignore_labels": ["PER"]}),
        ("bert", {}, {"aggregation_strategy": "none", "ignore_labels": []}),
    ],
)
async def test_architectures_and_parameters(tmp_path, model_type, tokenizer, parameters):
    case = entities_case(save_toy(tmp_path, "TokenClassification", model_type, tokenizer, **TAGS), **parameters)
    assert case.expected[-1]["entities"]
    await assert_conforms(case)
