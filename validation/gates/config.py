"""The `config` gate: what the checkpoint says of its model, against the source, field by field."""

from ..evidence import FailedCase, Findings, Location, judged, skipped
from ..subject import CARRIED, Subject


def check(subject: Subject) -> Findings:
    """Compare every setting that decides the logits."""
    if not subject.stated:
        return skipped("config", "the checkpoint stores no config; the source's was used")
    expected = subject.source.config.architecture
    differences = {origin: model.differences(expected) for origin, model in subject.stated.items()}
    if subject.vision and (source := subject.source.config.vision) and subject.carried_config:
        ours, theirs = subject.vision.computation(), source.computation()
        pairs = {name: (ours.get(name), theirs.get(name)) for name in ours | theirs}
        differences[CARRIED] |= {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    cases: dict[str, FailedCase] = {}
    for origin, fields in differences.items():
        for name, (found, wanted) in fields.items():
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
