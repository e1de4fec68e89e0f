"""The gates, the evidence that they return, and the reports drawn from it.

- `verification`: runs the gates on a `subject`
- `gates`: one file for each
- `models`: the two models that they compare
- `evidence`: what they return, with its `provenance`, its `schemas` and a `port_record`
- `causes`: the classic mistakes behind a weight that differs
- `evaluation`: whether training has helped
- `reports`: the pages
"""

from .evidence import Evidence

__all__ = ["Evidence"]
