"""Users' own PromQL, each confined to its namespace, and all asked as one query."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import promql_parser
from promql_parser import MatchOp, VectorSelector

from slicewise.api.service import Key
from slicewise.clients.prometheus import Prometheus, PrometheusError
from slicewise.policy.observed import Unknown

_LABEL = "slicewise_service"
_OPERATORS = {str(MatchOp.Equal): "=", str(MatchOp.NotEqual): "!=", str(MatchOp.Re): "=~", str(MatchOp.NotRe): "!~"}


@lru_cache(maxsize=4096)
def confined(query: str, namespace: str) -> str:
    """Raises ValueError. The text is written anew from the parsed query, so none of it can reach outside."""

    def confine(node: Any) -> Any:
        if not isinstance(node, VectorSelector):
            return None
        if node.matchers.or_matchers or node.at:
            raise ValueError("a selector may have neither `or` nor `@`")
        # The library ignores changes to a node, and its str() does not escape. So a new node is parsed.
        written = [
            f"{_name(each.name)}{_OPERATORS[str(each.op)]}{json.dumps(each.value, ensure_ascii=False)}"
            for each in node.matchers.matchers
        ]
        offset = f" offset {round(node.offset.total_seconds() * 1000)}ms" if node.offset else ""
        return promql_parser.parse(f"{node.name or ''}{{{','.join([*written, own])}}}{offset}")

    own = f'namespace="{namespace}"'
    return str(promql_parser.transform(promql_parser.parse(query), post_visit=confine).prettify())


def _name(label: str) -> str:
    if not label.isidentifier():
        raise ValueError(f"{label!r} is not a plain label name")
    return label


class Queries:
    """One that Prometheus refuses would fail all the others. So it is found, and from then on asked by itself."""

    def __init__(self, prometheus: Prometheus) -> None:
        self._prometheus = prometheus
        self._refused: set[str] = set()

    async def read(self, queries: Mapping[Key, str]) -> dict[Key, float | Unknown]:
        answers: dict[Key, float | Unknown] = {}
        terms = {}
        for key, query in queries.items():
            try:
                term = f'label_replace(sum({confined(query, key.namespace)}), "{_LABEL}", "{key}", "", "")'
                promql_parser.parse(term)
                terms[key] = term
            except ValueError as error:
                answers[key] = Unknown(f"the query is not PromQL that gives an instant vector: {error}")
        apart, self._refused = {key for key, term in terms.items() if term in self._refused}, set()
        for group in ([key for key in terms if key not in apart], *([key] for key in apart)):
            answers |= await self._ask({key: terms[key] for key in group})
        return answers

    async def _ask(self, terms: Mapping[Key, str]) -> dict[Key, float | Unknown]:
        if not terms:
            return {}
        try:
            values = {
                labels.get(_LABEL): value for labels, value in await self._prometheus.query(" or ".join(terms.values()))
            }
        except PrometheusError as error:
            if len(terms) == 1 or not error.is_refusal:
                self._refused.update(terms.values() if error.is_refusal else ())
                return dict.fromkeys(terms, Unknown(str(error)))
            pairs = list(terms.items())
            return await self._ask(dict(pairs[::2])) | await self._ask(dict(pairs[1::2]))
        return {key: values.get(str(key), Unknown("the query gives no number for this namespace")) for key in terms}
