"""What older releases lack on CPU. docs/versions.md says what the guard does without each."""

import lightning
import pytest
import torch
from packaging.version import Version

GLOO_TIMEOUTS = torch.__version__ >= "2.9"
GLOO_RECORDER = torch.__version__ >= "2.8"
FSDP2_ON_CPU = torch.__version__ >= "2.8"
OLD_LIGHTNING = Version(lightning.__version__) < Version("2.6")

needs_gloo_timeouts = pytest.mark.skipif(not GLOO_TIMEOUTS, reason="this torch cannot change gloo's timeouts")
needs_gloo_recorder = pytest.mark.skipif(not GLOO_RECORDER, reason="this torch has no flight recorder for gloo")
