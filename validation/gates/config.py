"""The `config` gate: what the checkpoint says of its model, against the source, field by field."""

from ..evidence import FailedCase, Findings, Location, judged, skipped
from ..subject import Subject


def check(subject: Subject) -> Findings:
    """Compare every setting that decides the logits."""
    if not subject.stated:
        return skipped("config", "the checkpoint stores no config; the source's was used")
    expected = subject.source.config.architecture
    cases: dict[str, FailedCase] = {}
    for origin, stated in subject.stated.items():
        for name, (found, wanted) in stated.differences(expected).items():
            cases[name] = subject.case(
                "config",
                f"{name} is {found} in {origin}, but the source's config implies {wanted}",
                f"Build the model with {name}={wanted}; `megaferry inspect` prints all its flags.",
                owner="config",
                location=Location(field=name),
            )
    custom = subject.checkpoint.config and subject.checkpoint.config.custom
    notes = (
        [f"what {custom} computes is not stored, so it is taken from the source"] if custom else []
    )
    metrics = {"differing_fields": len(cases), "fields": len(expected.computation())}
    return judged("config", list(cases.values()), metrics, {"differing_fields": 0}, notes)
