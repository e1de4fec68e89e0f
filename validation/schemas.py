"""pandera schemas for the tables behind the gates, and for those of the evidence."""

# pandas and pandera are not fully typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportUnknownLambdaType=false

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import pandera.pandas as pa
from pandera.errors import SchemaErrors

from ..bridge.plan import SHIFTED
from ..bridge.tensors import WEIGHT_DTYPES
from .evidence import Evidence

type Rows = Sequence[Mapping[str, Any]]

#: One row for each tensor of either side.
MANIFEST = pa.DataFrameSchema(
    {
        "side": pa.Column(str, pa.Check.isin(["source", "checkpoint"])),
        "name": pa.Column(str),
        "fate": pa.Column(
            str, pa.Check.isin(["moved", "alias", "carried", "dropped"], error="has no fate")
        ),
        "dtype": pa.Column(str),
        "elements": pa.Column(int, pa.Check.ge(0)),
        "planned": pa.Column(int, pa.Check.ge(0)),
    },
    checks=[
        pa.Check(
            lambda t: (t["fate"] != "moved") | (t["elements"] == t["planned"]),
            error="has other elements than the plan moves",
        ),
        pa.Check(
            lambda t: (t["fate"] != "moved") | t["dtype"].isin((*WEIGHT_DTYPES, SHIFTED)),
            error="has a type that a weight cannot have",
        ),
    ],
    unique=["side", "name"],
)

#: One row for each move.
PLAN = pa.DataFrameSchema(
    {
        "name": pa.Column(str),
        "read": pa.Column(int, pa.Check.gt(0, error="has an empty move")),
        "written": pa.Column(int),
    },
    checks=pa.Check(lambda t: t["read"] == t["written"], error="has a move between unequal boxes"),
)

_GATES = pa.DataFrameSchema(
    {
        "gate": pa.Column(str),
        "status": pa.Column(str, pa.Check.isin(["passed", "failed", "skipped"])),
        "metric": pa.Column(str),
        "value": pa.Column(float, nullable=True, coerce=True),
        "limit": pa.Column(float, nullable=True, coerce=True),
        "reason": pa.Column(str),
    },
    checks=[
        pa.Check(
            lambda t: (t["status"] != "passed") | t["limit"].isna() | (t["value"] <= t["limit"]),
            error="a gate passed with a figure beyond its limit",
            ignore_na=False,
        ),
        pa.Check(
            lambda t: (t["status"] != "skipped") | (t["reason"] != ""),
            error="a gate was skipped without a reason",
            ignore_na=False,
        ),
    ],
    unique=["gate", "metric"],
)
_LAYER_ERRORS = pa.DataFrameSchema(
    {
        "probe": pa.Column(str),
        "layer": pa.Column(float, pa.Check.ge(0), nullable=True, coerce=True),
        "module": pa.Column(str),
        "error": pa.Column(float, pa.Check.ge(0), nullable=True, coerce=True),
        "limit": pa.Column(float, pa.Check.gt(0), nullable=True, coerce=True),
    }
)


def violations(schema: pa.DataFrameSchema, rows: Rows) -> dict[int, str]:
    """Return every row that breaks a schema, with the first rule that it breaks."""
    try:
        schema.validate(pd.DataFrame(rows), lazy=True)
    except SchemaErrors as errors:
        cases: Any = errors.failure_cases
        found: dict[int, str] = {}
        for index, check in zip(cases["index"], cases["check"], strict=True):
            found.setdefault(0 if pd.isna(index) else int(index), str(check))
        return dict(sorted(found.items()))
    return {}


def evidence_tables(evidence: Evidence) -> dict[str, pd.DataFrame]:
    """Return the evidence as tables, which must not contradict themselves.

    Raises:
        SchemaErrors: They do, which is a fault of megaferry's own.
    """
    gates = [
        {"gate": gate.name, "status": gate.status, "metric": metric, "value": value}
        | {"limit": gate.limits.get(metric), "reason": gate.reason or ""}
        for gate in evidence.gates
        for metric, value in (gate.metrics or {"": None}).items()
    ]
    errors = [error.model_dump() for error in evidence.layer_errors]
    tables = {"gates": (_GATES, gates), "layer_errors": (_LAYER_ERRORS, errors)}
    return {
        name: schema.validate(pd.DataFrame(rows), lazy=True)
        for name, (schema, rows) in tables.items()
        if rows
    }
