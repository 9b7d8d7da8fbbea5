"""Release 0.2 pickled the launcher's optimizers under this module's name, and those files open."""

import sys

from ..integrations.launcher import peers, stand_ins

sys.modules[f"{__name__}.peers"], sys.modules[f"{__name__}.stand_ins"] = peers, stand_ins
