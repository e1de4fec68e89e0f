"""Print today's interface after removing from it, changing it and adding to it."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from interface import describe, dumps

from megaferry import flows
from megaferry.bridge import AutoBridge
from megaferry.profiles import GateError, Profile, load_profile
from megaferry.training import plugins
from megaferry.validation import Evidence

plugins.__all__.remove("redrawn")
del AutoBridge.export_hf_weights
load_profile.__defaults__ = (("smoke",), ())
GateError.exit_status = 9
del Evidence.model_fields["summary"]
verify = Profile.model_fields["verify"].annotation
verify.model_fields["max_tokens"].default = 2000
verify.model_rebuild(force=True)
flows.nightly.name = "daily"

AutoBridge.novelty = lambda self: None
plugins.novelty = lambda: None
plugins.__all__.append("novelty")

sys.stdout.write(dumps(describe(Path(sys.argv[1]))))
